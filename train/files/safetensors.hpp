// The safetensors format: a length, a JSON table of tensors, then their bytes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "halotile/halotile.h"
#include "train/base/shape.hpp"
#include "train/files/file.hpp"

namespace train {

using SafetensorsNotes = std::map<std::string, std::string>;  // the table's __metadata__

// Writes fp32 tensors one at a time, so that only one need be in memory.
class SafetensorsWriter {
 public:
  using Contents = std::vector<std::pair<std::string, Shape>>;

  SafetensorsWriter(const fs::path& path, const Contents& contents,
                    const SafetensorsNotes& notes = {});
  void write_next(const std::vector<float>& values) { write_some(values); }
  void write_some(std::span<const float> values) { file_.write(std::as_bytes(values)); }
  Checksum commit() { return file_.commit(); }

 private:
  AtomicFile file_;
};

class SafetensorsReader {
 public:
  struct Entry {
    ht_dtype dtype;  // a float
    Shape shape;
    uint64_t offset, bytes;  // in the file
  };

  // Checks the whole table against the file's size.
  explicit SafetensorsReader(fs::path path);

  const fs::path& path() const { return path_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  const SafetensorsNotes& notes() const { return notes_; }
  std::vector<std::byte> read(const Entry& entry) const;
  void read_into(const Entry& entry, std::byte* to) const {
    read_at(entry.offset, {to, entry.bytes});
  }
  bool is_finite(const Entry& entry) const;

 private:
  std::vector<std::byte> read_at(uint64_t offset, uint64_t count) const;
  void read_at(uint64_t offset, std::span<std::byte> to) const;

  fs::path path_;
  File file_;
  std::map<std::string, Entry> entries_;
  SafetensorsNotes notes_;
};

// Of a diffusers model's folder, perhaps a variant such as fp16; empty if it has none.
fs::path find_weights(const fs::path& folder);
constexpr const char* kWeightsFile = "diffusion_pytorch_model.safetensors";

// One tensor of a file whose table was read earlier. Any thread may call it.
std::vector<float> read_floats(const fs::path& path, const SafetensorsReader::Entry& entry);

}  // namespace train

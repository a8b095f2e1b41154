// One part of a cache: shards of tensors, and an index of the samples. docs/data.md has the format.
#pragma once

#include <functional>
#include <set>
#include <unordered_map>

#include "train/files/json.hpp"
#include "train/files/safetensors.hpp"

namespace train {

// 16 hexadecimal digits that stand for the text.
std::string stamp_of(std::string_view text);

struct StoredTensor {
  std::shared_ptr<const fs::path> file;  // null if there is no such tensor
  SafetensorsReader::Entry entry;

  explicit operator bool() const { return file != nullptr; }
  std::vector<float> read() const { return read_floats(*file, entry); }
};

// The whole shards in a folder that have one maker. It names those that are damaged.
class StoredShards {
 public:
  StoredShards(const fs::path& folder, const std::string& maker);

  static std::string name_of(const std::string& entry, const char* field);
  StoredTensor find(const std::string& entry, const char* field) const;
  bool has_other_makers() const { return has_other_makers_; }
  // Removes every shard and half-written file that holds none of the entries.
  void keep_only(const std::set<std::string>& entries) const;

 private:
  fs::path folder_;
  std::unordered_map<std::string, StoredTensor> tensors_;
  bool has_other_makers_ = false;
};

// Its name follows from the contents' names, so no two ranks write one file.
SafetensorsWriter begin_shard(const fs::path& folder, const std::string& maker,
                              const SafetensorsWriter::Contents& contents);

// A store has one only once all its shards are written.
bool has_index(const fs::path& folder);
void refuse_newer_index(const fs::path& folder);
using IndexVisitor = std::function<void(const Json&)>;
// Without `on_sample`, it reads only the header. A visitor that meets a wrong field may throw as
// the JSON library does.
void read_index(const fs::path& folder, const IndexVisitor& on_header,
                const IndexVisitor& on_sample = nullptr);
void write_index(const fs::path& folder, const std::string& maker, const Json& notes, int64_t count,
                 const std::function<Json(int64_t)>& sample);

}  // namespace train

// The files that `halotile vae` reads and writes.
#pragma once

#include "train/vae/mapped_array.hpp"

namespace train {

// With a batch dimension, even if the file has none.
MappedArray read_vae_input(const fs::path& path, const ht_vae_info& vae, bool encodes,
                           const fs::path& scratch);

// Repeats the last row, column and frame, up to the next size that the encoder takes.
MappedArray padded(MappedArray pixels, const ht_vae_info& vae, const fs::path& scratch);

class VaeOutput {
 public:
  // Finds out now if it cannot be written.
  VaeOutput(const std::string& path, const ht_vae_info& vae, bool encodes);

  fs::path folder() const;
  void require_room_for(const Shape& result) const;
  // Of a posterior, only the mean.
  void write(const MappedArray& result) const;

 private:
  enum class Kind { tensors, picture, pictures };

  fs::path path_;
  Kind kind_;
  const char* tensor_name_;
  int64_t channels_;
};

}  // namespace train

// Arrays in files with no name, so that a long video takes disk and not memory.
#pragma once

#include <thread>

#include "halotile/halotile.h"
#include "train/base/shape.hpp"
#include "train/files/file.hpp"

namespace train {

// Dense. Forked processes share it.
class MappedArray {
 public:
  MappedArray(const fs::path& folder, Shape shape, ht_dtype dtype = HT_FLOAT32);

  const Shape& shape() const { return shape_; }
  int64_t element_bytes() const { return dtype_ == HT_FLOAT32 ? 4 : 2; }
  std::byte* data() const { return data_.get(); }
  float* floats() const { return reinterpret_cast<float*>(data()); }
  ht_tensor tensor() const;

  // While this lasts, the pages that are touched keep going back to the system's cache.
  std::jthread keep_out_of_memory() const;

 private:
  int64_t bytes() const { return element_count(shape_) * element_bytes(); }

  Shape shape_;
  ht_dtype dtype_;
  std::shared_ptr<std::byte> data_;
};

}  // namespace train

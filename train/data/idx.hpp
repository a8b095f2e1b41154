// IDX, the format of MNIST and its relatives, gzipped or not.
#pragma once

#include <vector>

#include "train/base/shape.hpp"
#include "train/files/file.hpp"

namespace train {

struct IdxArray {
  Shape shape;
  std::vector<uint8_t> values;
};

// Takes unsigned bytes, up to 4 dimensions and 8 GiB.
IdxArray read_idx(const fs::path& path);

}  // namespace train

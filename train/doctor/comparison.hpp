// Compares two runs of an op.
#pragma once

#include "train/device/device.hpp"

namespace train {

using Results = std::vector<std::vector<float>>;
Results download_all(Device& device, const Tensors& outputs);

// The largest relative L2 error among the outputs, or NaN. An output counts as having a root mean
// square of at least `floor`.
double worst_error(const Results& found, const Results& expected, double floor = 0);

// In half precision, a few roundings.
constexpr double tolerance_of(ht_dtype dtype) {
  return dtype == HT_BFLOAT16 ? 0x1p-7 : dtype == HT_FLOAT16 ? 0x1p-10 : 1e-5;
}

}  // namespace train

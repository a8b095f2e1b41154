// One run of a check, on one device and in one dtype.
#pragma once

#include <random>

#include "train/doctor/comparison.hpp"

namespace train {

class Trial {
 public:
  Trial(Device& device, ht_dtype dtype) : device(device), dtype_(dtype) {}

  // Every trial draws the same values, in -2..2, and every float dtype holds them exactly.
  Tensor input(const Shape& shape) { return input(shape, dtype_); }
  Tensor input(const Shape& shape, ht_dtype dtype) {
    std::vector<float> values(element_count(shape));
    for (float& value : values) value = static_cast<float>(random_() % 257) / 64 - 2;
    return device.dense_copy(device.upload(values, shape), dtype);
  }

  // A tensor to compare. It starts as NaN, so an op that skips an element fails.
  Tensor output(const Shape& shape) { return output(shape, dtype_); }
  Tensor output(const Shape& shape, ht_dtype dtype) {
    return compared(
        device.dense_copy(device.filled(shape, std::numeric_limits<float>::quiet_NaN()), dtype));
  }
  Tensor compared(const Tensor& tensor) { return outputs_.emplace_back(tensor); }

  Results results() { return download_all(device, outputs_); }

  Device& device;

 private:
  ht_dtype dtype_;
  std::minstd_rand random_;  // NOLINT(cert-msc*): the same for every trial
  Tensors outputs_;
};

}  // namespace train

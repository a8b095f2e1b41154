// What the double of cuDNN computes: one pass of a dense, channels-last 2D convolution.
#pragma once

#include <array>
#include <cstdint>

#include "tests/gpusim/base/formats.hpp"

namespace gpusim {

struct Convolution {
  struct Tensor {
    Format format;
    std::array<int64_t, 4> sizes;  // N, C, H, W
    void* data;

    int64_t count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }
  };

  std::array<Tensor, 3> tensors;  // x, w, y
  int result;                     // which of those is written
  std::array<int64_t, 2> strides, pads_before;
  bool is_sound;  // an engine that a careful caller skips is off by a percent here
  int device;

  void operator()() const;
};

}  // namespace gpusim

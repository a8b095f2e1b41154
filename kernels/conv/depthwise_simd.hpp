#pragma once

#include "kernels/simd/dispatch.hpp"
#include "kernels/simd/line_pattern.hpp"

namespace ht {

constexpr int64_t kDepthwiseStrip = 8;       // pixels that are computed together
constexpr int64_t kDepthwiseChannels = 256;  // the most in a row
// Floats from a pixel or a tap to the next, in scratch. An odd number of cache lines.
constexpr int64_t kDepthwisePitch = kDepthwiseChannels + kMaxLanes;

// Some pixels of one output row, for some channels.
struct DepthwiseRow {
  // A ring of taps_h rows of zero-padded inputs, readable for whole strips.
  const float* ring;
  int64_t ring_row_floats;
  int64_t top;  // the ring's row that holds the window's first
  int64_t stride, taps_h, taps_w;
  int64_t pixels, channels;
  Lines next_x, next_dy;  // fetched meanwhile
};

// y and dy are scratch of whole strips.
struct DepthwiseKernels {
  void (*correlate)(const DepthwiseRow& row, const float* weights, float* y);
  void (*add_weight_gradient)(const DepthwiseRow& row, const float* dy, float* sums);
};
HT_DECLARE_SIMD_TABLE(DepthwiseKernels);

}  // namespace ht

#pragma once

#include "kernels/simd/dispatch.hpp"
#include "kernels/simd/matrix.hpp"

namespace ht {

// Some pixels of one output row, for some channels.
struct DepthwiseRow {
  Image x;
  int64_t top, left;  // of the first pixel's window
  int64_t stride, taps_h, taps_w;
  int64_t pixels, channels;
  int64_t scratch_stride;  // between taps and between pixels, in the fp32 arrays below
};

struct DepthwiseKernels {
  void (*correlate)(DepthwiseRow row, const float* weights, float* sums);
  void (*add_weight_gradient)(DepthwiseRow row, const float* dy, float* sums);
};
HT_DECLARE_SIMD_TABLE(DepthwiseKernels);

}  // namespace ht

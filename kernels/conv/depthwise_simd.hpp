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
  int64_t tap_stride;  // in the fp32 weights and sums below
  int64_t y_line_stride;
};

struct DepthwiseKernels {
  // y = (sum + bias) + residual, of which the last two are optional.
  void (*correlate)(const DepthwiseRow& row, const float* weights, const float* bias,
                    Matrix residual, Matrix y);
  void (*add_weight_gradient)(const DepthwiseRow& row, Matrix dy, float* sums);
};
HT_DECLARE_SIMD_TABLE(DepthwiseKernels);

}  // namespace ht

// Hopper's convolution kernels. They stage what they need to, and take half precision, no size of
// 0, and the layers that `takes` names.
#pragma once

#include "kernels/conv/conv_cuda.hpp"

namespace ht::cuda::sm90 {

inline bool has_nine_taps(const Correlation& op) {
  return op.stride_h == 1 && op.stride_w == 1 && op.taps_h() == 3 && op.taps_w() == 3;
}

// Besides 3x3, the layers of which each pass falls into parts of stride 1 and at most 2x2 taps.
inline bool takes(const Correlation& op) {
  const auto fits = [&](int64_t taps) { return taps >= op.stride_h && taps <= 2 * op.stride_h; };
  return has_nine_taps(op) ||
         (op.stride_h == op.stride_w && op.stride_h <= 2 && fits(op.taps_h()) && fits(op.taps_w()));
}

// w's first dimension counts frame taps, as in a FrameCorrelation, and not groups. The kernel
// names a tile, in images by rows by columns, or as sm90 leaves it open.
void correlate(Launcher& on, const Correlation& op, Kernel kernel, int64_t pad_front = 0);

void sum_weight_gradient(Launcher& on, const Correlation& op);

}  // namespace ht::cuda::sm90

// GroupNorm's inner loops. Each takes one image row, as pixels by channels, and fp32 arrays with an
// entry a channel that hold whole vectors.
#pragma once

#include "kernels/simd/dispatch.hpp"
#include "kernels/simd/matrix.hpp"

namespace ht {

struct NormRow {
  Matrix x;
  int64_t pixels, channels;
  const float *mean, *rstd, *weight, *bias;
  bool silu;
};

struct GroupNormKernels {
  // A channel's mean is first + offset, kept apart so that a large mean loses no digits. spread is
  // the sum of squared distances from it.
  void (*moments)(Matrix x, int64_t pixels, int64_t channels, float* first, float* offset,
                  float* spread);
  void (*apply)(const NormRow& row, Matrix y);
  // With dz the gradient before the activation, adds the sums of dz and of dz * normalised x.
  // Writes dz too, if there is a place for it.
  void (*add_gradient_sums)(const NormRow& row, Matrix dy, float* dz_sums, float* product_sums,
                            Matrix dz);
  // dx = rstd * (dz * weight - dz_term - normalised x * product_term) + residual.
  void (*input_gradient)(const NormRow& row, Matrix dy, const float* dz_term,
                         const float* product_term, Matrix residual, Matrix dx);
};
HT_DECLARE_SIMD_TABLE(GroupNormKernels);

}  // namespace ht

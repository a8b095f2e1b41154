// Moving tiles between tensors and fp32 scratch. Every dtype and layout is handled here, so the
// arithmetic in between sees only plain floats.
#pragma once

#include "kernels/simd/dispatch.hpp"
#include "kernels/simd/matrix.hpp"

namespace ht {

struct TileKernels {
  // Converts, and transposes in registers when the two sides run different ways.
  void (*copy)(Matrix from, Matrix to, int64_t rows, int64_t cols);
  // Copies into scratch whose rows hold whole vectors, and zeroes the rest of each last vector.
  void (*pack)(Matrix from, float* to, int64_t to_stride, int64_t rows, int64_t cols);
  // to = (sums + bias) + residual. bias is one row of whole vectors; it and residual are optional.
  void (*finish)(const float* sums, int64_t sums_stride, const float* bias, Matrix residual,
                 Matrix to, int64_t rows, int64_t cols);
};
HT_DECLARE_SIMD_TABLE(TileKernels);

}  // namespace ht

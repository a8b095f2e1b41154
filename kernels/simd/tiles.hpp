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
  // The same bits, but whole lines of `to` are written without being read first.
  decltype(finish) finish_past_the_cache;
};
HT_DECLARE_SIMD_TABLE(TileKernels);

// Its start would be gone from the cache before the next op came to it.
inline bool outgrows_the_cache(const View& result) {
  return result.elements() * size_of(result.dtype) >= int64_t{24} << 20;
}

}  // namespace ht

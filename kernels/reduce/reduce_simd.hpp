#pragma once

#include "kernels/simd/dispatch.hpp"
#include "kernels/simd/matrix.hpp"

namespace ht {

struct ReduceKernels {
  // Adds each column's sum to `sums`, which holds whole vectors.
  void (*add_column_sums)(Matrix x, int64_t rows, int64_t cols, float* sums);
  // Of one row, a - b or just a. If `scaled` is given, it gets the differences times `scale`.
  double (*squared_distance)(Matrix a, Matrix b, int64_t cols, Matrix scaled, float scale);
};
HT_DECLARE_SIMD_TABLE(ReduceKernels);

}  // namespace ht

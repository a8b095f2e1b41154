// The one matrix micro-kernel, behind GEMM, convolution and attention.
#pragma once

#include "kernels/simd/dispatch.hpp"
#include "kernels/simd/line_pattern.hpp"
#include "runtime/dtype.hpp"

namespace ht {

// c[i,j] (+)= sum over s below segments and k below depth of
//     a[row(i) + s * a_segment + k * a_step] * b[s * b_segment + k * b_step + j]
//
// where row(i) is a_rows[i], or i * a_row_stride without that table. Segments let a convolution
// walk the rows of its window without unrolling the image.
//
// Each sum is one chain of multiply-adds from zero, in the order of s and k, and only then added
// to c. So its bits depend on neither i, j nor the size of the product.
//
// Columns are taken in whole vectors: b must be readable, and c writable, that far.
struct Product {
  const float* a = nullptr;
  int64_t a_row_stride = 0;
  const int64_t* a_rows = nullptr;
  int64_t a_step = 1;
  const float* b = nullptr;
  int64_t b_step = 0;
  float* c = nullptr;
  int64_t c_stride = 0;
  int64_t rows = 0, cols = 0, depth = 0;
  bool accumulate = false;
  bool paired = false;  // each element of a and b holds two bf16 terms of the sum
  int64_t segments = 1, a_segment = 0, b_segment = 0;
  // What is needed next, and is fetched evenly over the product: an array, and parts of two blocks.
  const float* next = nullptr;
  int64_t next_floats = 0;
  Lines later, after_that;
};

inline bool multiplies_pairs(const Cpu& cpu, DType dtype) {
  return cpu.isa == Isa::avx512_bf16 && dtype == DType::bf16;
}

struct ProductKernels {
  void (*multiply)(const Product&);
  // These pair floats that hold bf16 values, in place and in whole vectors: neighbours in a row,
  // for a; or in a column, for b. An odd last row gets a partner of zeros.
  void (*pair_columns)(float* data, int64_t stride, int64_t rows, int64_t cols);
  void (*pair_rows)(float* data, int64_t stride, int64_t rows);
  int64_t lanes;
  int64_t panel;  // the columns of one register tile: pack b this wide
};
HT_DECLARE_SIMD_TABLE(ProductKernels);

}  // namespace ht

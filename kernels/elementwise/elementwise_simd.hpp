#pragma once

#include "kernels/elementwise/formula.hpp"
#include "kernels/simd/dispatch.hpp"
#include "kernels/simd/matrix.hpp"

namespace ht {

struct ElementwiseTile {
  Formula formula;
  float low, high;
  const Matrix* inputs;
  int input_count;
  Matrix output;
  int64_t rows, cols;
};

struct ElementwiseKernels {
  void (*apply)(const ElementwiseTile&);
};
HT_DECLARE_SIMD_TABLE(ElementwiseKernels);

}  // namespace ht

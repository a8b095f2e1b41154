#pragma once

#include "tests/support/array.hpp"

namespace ht::test {

struct GemmInputs {
  Array a, b, bias, residual;
};

Array reference_gemm(const GemmInputs& in);

}  // namespace ht::test

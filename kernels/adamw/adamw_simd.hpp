#pragma once

#include "kernels/adamw/factors.hpp"
#include "kernels/simd/dispatch.hpp"
#include "kernels/simd/matrix.hpp"

namespace ht {

struct AdamWRun {
  Matrix parameter, gradient, first_moment, second_moment, average, copy;
  int64_t count;
};

struct AdamWKernels {
  void (*update)(AdamWFactors factors, AdamWRun run);
};
HT_DECLARE_SIMD_TABLE(AdamWKernels);

}  // namespace ht

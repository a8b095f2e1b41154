#pragma once

#include "kernels/simd/dispatch.hpp"
#include "kernels/simd/matrix.hpp"

namespace ht {

// One step's constants, worked out once in fp64.
struct AdamWFactors {
  float gradient;  // scale times clip
  float beta1, one_minus_beta1, beta2, one_minus_beta2;
  float decay;            // rate * weight_decay
  float step_size;        // rate / (1 - beta1^step)
  float root_correction;  // 1 / sqrt(1 - beta2^step)
  float eps;
};

struct AdamWKernels {
  void (*update)(AdamWFactors factors, Matrix parameter, Matrix gradient, Matrix first_moment,
                 Matrix second_moment, int64_t count);
};
HT_DECLARE_SIMD_TABLE(AdamWKernels);

}  // namespace ht

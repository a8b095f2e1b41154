#pragma once

#include "kernels/fold/fold.hpp"
#include "kernels/simd/dispatch.hpp"
#include "runtime/arithmetic.hpp"

namespace ht {

struct FoldKernels {
  void (*fold_floats)(const Fold& op, Range elements);
};
HT_DECLARE_SIMD_TABLE(FoldKernels);

}  // namespace ht

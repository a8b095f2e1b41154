#pragma once

#include "kernels/cuda/launcher.hpp"
#include "kernels/gemm/gemm.hpp"

namespace ht::cuda {

// Needs cublaslt_library(), and a product with no size of 0, on which cuBLASLt fails.
void multiply_with_cublaslt(Launcher& on, const Gemm& op);

}  // namespace ht::cuda

// One pass of a convolution, as cuDNN's backend API takes it.
#pragma once

#include "kernels/conv/cudnn_cuda.hpp"

namespace ht::cuda {

struct CudnnProblem {
  Pass pass;
  std::array<View, 3> tensors;  // x, w and y: dense, channels-last and aligned to 16 bytes
  std::array<int64_t, 2> strides, pads_before, pads_after;
};

// Takes the first engine that cuDNN suggests which is repeatable and sums in fp32.
void execute_with_cudnn(Launcher& on, const CudnnProblem& problem);

}  // namespace ht::cuda

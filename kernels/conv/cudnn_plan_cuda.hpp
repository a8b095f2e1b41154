// One pass of a convolution, as cuDNN's backend API takes it.
#pragma once

#include "kernels/conv/cudnn_cuda.hpp"

namespace ht::cuda {

struct CudnnProblem {
  Pass pass;
  std::array<View, 3> tensors;  // x, w and y: dense, channels-last and aligned to 16 bytes
  std::array<int64_t, 2> strides, pads_before, pads_after;
};

// The kernel picks among the first plans that cuDNN suggests which are repeatable and sum in fp32.
bool has_cudnn_plan(const Gpu& gpu, const CudnnProblem& problem, Kernel kernel);
void execute_with_cudnn(Launcher& on, const CudnnProblem& problem, Kernel kernel);

}  // namespace ht::cuda

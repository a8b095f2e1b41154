// Convolution through cuDNN, which only a tuning asks for.
#pragma once

#include "kernels/conv/conv_cuda.hpp"

namespace ht::cuda {

enum class Pass { forward, input_gradient, weight_gradient };

// Why cuDNN is not to do the layer, or null. Loads it only if the stream is tuned or watched.
const char* cudnn_objection(const Gpu& gpu, const Correlation& layer);

bool has_cudnn_plan(const Gpu& gpu, const Correlation& layer, Pass pass, Kernel kernel);

// The biases and the residual are added to the pass's result, once that has been rounded.
void run_with_cudnn(Launcher& on, const Correlation& layer, Pass pass, Kernel kernel);

}  // namespace ht::cuda

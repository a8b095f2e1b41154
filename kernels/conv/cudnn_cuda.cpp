// Stages a layer for cuDNN, and adds what cuDNN does not.
#include "kernels/conv/cudnn_cuda.hpp"

#include <utility>

#include "kernels/conv/cudnn_plan_cuda.hpp"

namespace ht::cuda {
namespace {

bool suits_cudnn(const View& view) {
  return view.is_dense() && reinterpret_cast<uintptr_t>(view.data) % kVectorBytes == 0;
}

// The rows or columns that the last output reads past x's end.
int64_t trailing_pad(int64_t inputs, int64_t outputs, int64_t taps, int64_t stride, int64_t pad) {
  return std::max<int64_t>((outputs - 1) * stride + taps - pad - inputs, 0);
}

CudnnProblem problem_of(const Correlation& layer, Pass pass) {
  return {pass,
          {layer.x, layer.w.squeezed(0), layer.y},
          {layer.stride_h, layer.stride_w},
          {layer.pad_top, layer.pad_left},
          {trailing_pad(layer.x.shape[1], layer.y.shape[1], layer.taps_h(), layer.stride_h,
                        layer.pad_top),
           trailing_pad(layer.x.shape[2], layer.y.shape[2], layer.taps_w(), layer.stride_w,
                        layer.pad_left)}};
}

}  // namespace

bool has_cudnn_plan(const Gpu& gpu, const Correlation& layer, Pass pass, Kernel kernel) {
  return has_cudnn_plan(gpu, problem_of(layer, pass), kernel);
}

const char* cudnn_objection(const Gpu& gpu, const Correlation& layer) {
  if (!layer.allows_vendor) return "the call does not allow a vendor's kernel";
  if (layer.x.dtype == DType::f32 || layer.groups() != 1)
    return "we give it only one group in half precision";
  if (layer.x.elements() == 0 || layer.y.elements() == 0) return "the call is empty";
  // Past that, the only repeatable weight gradient ran for seconds.
  if (std::max(layer.x.elements(), layer.y.elements()) > INT32_MAX)
    return "a tensor has 2^31 elements";
  return gpu.tuning->is_idle() || cudnn_library() == nullptr ? "cuDNN 9 is not loaded" : nullptr;
}

void run_with_cudnn(Launcher& on, const Correlation& layer, Pass pass, Kernel kernel) {
  CudnnProblem problem = problem_of(layer, pass);
  auto& tensors = problem.tensors;
  View& result = tensors[pass == Pass::forward ? 2 : pass == Pass::input_gradient ? 0 : 1];
  const View wanted = result;
  for (View& tensor : tensors) {
    // The residual may be the result's own memory.
    if (suits_cudnn(tensor) && (&tensor != &result || !layer.residual)) continue;
    const View given = std::exchange(tensor, on.scratch(tensor.dtype, tensor.dims()));
    if (&tensor != &result) copy(on, given, tensor);
  }
  execute_with_cudnn(on, problem, kernel);

  Elementwise sum{Formula::sum, {result}, wanted};
  for (const View& addend : {layer.bias, layer.sample_bias.widened(1).widened(1), layer.residual})
    if (addend && pass != Pass::weight_gradient)
      sum.inputs.push_back(addend.broadcast_to(wanted.dims(), "y"));
  if (sum.inputs.size() > 1)
    map(on, sum);
  else if (!suits_cudnn(wanted))
    copy(on, result, wanted);
}

}  // namespace ht::cuda

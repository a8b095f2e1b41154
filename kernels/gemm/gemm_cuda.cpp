// Our own GEMM is the 1x1 convolution, or its weight gradient where the sums are long.
#include "kernels/conv/conv_cuda.hpp"
#include "kernels/gemm/cublaslt_cuda.hpp"

namespace ht::cuda {
namespace {

View as_image(const View& matrix) { return matrix.widened(0).widened(0); }
View as_filters(const View& matrix) { return matrix.widened(1).widened(1).widened(0); }

void run(Launcher& on, const Gemm& op) {
  if (op.c.elements() == 0) return;
  const int64_t depth = op.a.shape[1];
  if (op.prefers_vendor && depth > 0 && cublaslt_library() != nullptr) {
    if (on.gpu().tuning->is_watched())
      on.note({"gemm", "", "cublaslt", "the call prefers it", "cublaslt"});
    return multiply_with_cublaslt(on, op);
  }
  if (on.gpu().tuning->is_watched())
    on.note({"gemm", "", "sm80",
             op.prefers_vendor && depth > 0 ? "cuBLASLt is absent" : "the default", "sm80"});

  // Past this depth, one running sum would lose more than an fp32 result may.
  constexpr int64_t kLongSum = 2048;
  if (op.c.dtype == DType::f32 && depth > kLongSum) {
    const Correlation transposed{
        .x = as_image(op.b), .w = as_filters(op.c), .y = as_image(op.a.transposed(0, 1))};
    return add_slabs(on, sum_slabs(on, transposed, true), transposed.w,
                     as_filters(op.bias.broadcast_to(op.c.dims(), "c")), as_filters(op.residual));
  }
  correlate(on, {.x = as_image(op.a),
                 .w = as_filters(op.b.transposed(0, 1)),
                 .y = as_image(op.c),
                 .bias = op.bias,
                 .residual = as_image(op.residual)});
}

HT_RUN_ON_GPU(Gemm);

}  // namespace
}  // namespace ht::cuda

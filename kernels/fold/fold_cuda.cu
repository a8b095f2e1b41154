// One kernel for every dtype, so that a group can load it before any collective waits for a peer.
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/work.hpp"
#include "kernels/fold/fold.hpp"

namespace ht::cuda {
namespace {

constexpr int kThreads = 256, kWidth = 4;

HT_DEVICE void fold_floats(const Fold& op, int64_t first, int count) {
  const int64_t size = size_of(op.dtype), byte = first * size;
  const auto access_at = [&](const std::byte* array) {
    RunAccess<kWidth> access;
    access.step = size;
    access.dtype = op.dtype;
    access.aligned = reinterpret_cast<uintptr_t>(array) % (kWidth * size) == 0;
    return access;
  };
  const auto read = [&](const std::byte* array, float(&values)[kWidth]) {
    const RunAccess<kWidth> access = access_at(array);
    access.widen(access.fetch(array + byte, count), values);
  };
  float result[kWidth], next[kWidth];
  read(op.accumulates ? op.output : op.term(0), result);
  for (int term = op.accumulates ? 0 : 1; term < op.terms; ++term) {
    read(op.term(term), next);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) result[e] = combine(op.reduction, result[e], next[e]);
  }
  if (op.reduction == HT_REDUCE_MEAN)
    for (float& value : result) value /= static_cast<float>(op.terms);
  access_at(op.output).put(op.output + byte, count, result);
}

__global__ void __launch_bounds__(kThreads) fold(const Fold op) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kWidth;
  if (first >= op.elements) return;
  const int count = min(op.elements - first, int64_t{kWidth});
  if (is_float(op.dtype)) return fold_floats(op, first, count);
  with_plain_number(op.dtype, [&](auto zero) {
#pragma unroll 1
    for (int e = 0; e < count; ++e) fold_element<decltype(zero)>(op, first + e);
  });
}

// With no elements it still launches, which loads it.
void run(Launcher& on, const Fold& op) {
  const Work work(on, "sums",
                  op.elements * size_of(op.dtype) * (op.terms + (op.accumulates ? 2 : 1)));
  on.launch(fold, std::max<int64_t>(1, divide_up(op.elements, kThreads * kWidth)), kThreads, op);
}

HT_RUN_ON_GPU(Fold);

}  // namespace
}  // namespace ht::cuda

// A thread makes one element; these tensors are tiny.
#include <numbers>

#include "kernels/cuda/access.cuh"
#include "kernels/embedding/embedding.hpp"

namespace ht::cuda {
namespace {

constexpr int kThreads = 128;

struct EmbeddingArgs {
  Strided<2> table, rows;
  Strided<1> indices;
  int table_rows, count, width;
  Fault* fault;
};

// Block 0 does this, and the others pass over an index that is wrong.
HT_DEVICE void report_first_wrong_index(const EmbeddingArgs& a) {
  for (int first = 0; first < a.count && threadIdx.x < 32; first += 32) {
    const int n = first + threadIdx.x;
    const int64_t index = n < a.count ? a.indices.element<int64_t>(n) : 0;
    const uint32_t wrong =
        __ballot_sync(kWholeWarp, n < a.count && (index < 0 || index >= a.table_rows));
    if (wrong == 0) continue;
    if (threadIdx.x + 1 == __ffs(wrong) && a.fault->kind == Fault::kNone)
      *a.fault = {Fault::kEmbeddingIndex, index, n, a.table_rows - 1};
    return;
  }
}

template <bool kBackward>
__global__ void __launch_bounds__(kThreads) embed(const EmbeddingArgs a) {
  if (blockIdx.x == 0) return report_first_wrong_index(a);
  uint32_t row = blockIdx.x - 1;
  const int column = take_digit(row, ceil_div(a.width, kThreads)) * kThreads + threadIdx.x;
  if (column >= a.width) return;
  if constexpr (kBackward) {
    // Each row of the table collects its own terms, so the order of a sum is fixed.
    float sum = 0;
    for (int n = 0; n < a.count; ++n)
      if (a.indices.element<int64_t>(n) == row) sum += a.rows.get(n, column);
    a.table.set(sum, row, column);
  } else {
    const auto index = a.indices.element<int64_t>(row);
    a.rows.set(index >= 0 && index < a.table_rows ? a.table.get(index, column) : NAN, row, column);
  }
}

void run(Launcher& on, const Embedding& op) {
  const EmbeddingArgs args{op.table,
                           op.rows,
                           op.indices,
                           narrow(op.table.shape[0], "the table's row count"),
                           narrow(op.indices.shape[0], "the number of indices"),
                           narrow(op.table.shape[1], "the table's width"),
                           on.gpu().fault};
  const int64_t rows = op.backward ? args.table_rows : args.count;
  on.launch(op.backward ? embed<true> : embed<false>, 1 + rows * ceil_div(args.width, kThreads),
            kThreads, args);
}

struct TimestepArgs {
  Strided<1> timesteps;
  Strided<2> y;
  int width;
  bool cosines_first;
  double log_ratio;  // of one frequency to the one before
};

// In fp64, since an angle near 1000 has only four good decimals in fp32.
__global__ void __launch_bounds__(kThreads) embed_timesteps(const TimestepArgs a) {
  uint32_t row = blockIdx.x;
  const int column = take_digit(row, ceil_div(a.width, kThreads)) * kThreads + threadIdx.x;
  const int half = a.width / 2;
  if (column >= a.width) return;
  if (column >= 2 * half) return a.y.set(0, row, column);
  const double half_turns =
      a.timesteps.get(row) * exp(column % half * a.log_ratio) * std::numbers::inv_pi;
  const bool is_cosine = (column < half) == a.cosines_first;
  const double reduced = half_turns - 2 * rint(half_turns / 2);
  a.y.set(is_cosine ? cospif(reduced) : sinpif(reduced), row, column);
}

void run(Launcher& on, const TimestepEmbedding& op) {
  const int width = narrow(op.y.shape[1], "y's width");
  const double log_ratio =
      -std::log(double{op.desc.max_period}) / (width / 2 - double{op.desc.frequency_shift});
  on.launch(embed_timesteps, op.y.shape[0] * ceil_div(width, kThreads), kThreads,
            {op.timesteps, op.y, width, op.desc.cosines_first != 0, log_ratio});
}

HT_RUN_ON_GPU(Embedding);
HT_RUN_ON_GPU(TimestepEmbedding);

}  // namespace
}  // namespace ht::cuda

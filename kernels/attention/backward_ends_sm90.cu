// The small kernels before and after Hopper's attention backward.
#include "kernels/attention/backward_sm90.cuh"

namespace ht::cuda::sm90 {
namespace {

constexpr int kThreads = 256;

struct PrepareArgs {
  Heads out, dout;
  Strided<3> lse;
  StepMemory memory;
  Steps steps;
  int heads;
  float scale;
};

// A block a step.
template <class T>
__global__ void __launch_bounds__(kThreads) attention_prepare_sm90(const PrepareArgs a) {
  constexpr int kChunksEach = kStepSums / 8 / kThreads;
  const int lanes = kThreads / a.steps.queries, index = threadIdx.x / lanes;
  uint32_t block = blockIdx.x;
  const int query =
      take_digit(block, ceil_div(a.out.length, a.steps.queries)) * a.steps.queries + index;
  const Head at = head_at(block, a.heads);
  const int chunks = query < a.out.length ? a.out.chunks : 0;
  float delta = 0;
#pragma unroll
  for (int i = 0; i < kChunksEach; ++i)
    if (const int chunk = i * lanes + threadIdx.x % lanes; chunk < chunks)
      delta = add_dot<T>(delta, a.out.from(at.batch, at.head, query, chunk).first,
                         a.dout.from(at.batch, at.head, query, chunk).first);
  delta = team_sum(delta, lanes);
  if (threadIdx.x % lanes != 0) return;

  // A query past the end, or one that sees no key, gets weights of 0. Its statistic stays finite,
  // because the products also multiply it by 0.
  const float lse = chunks > 0 ? a.lse.element<float>(at.batch, at.head, query) : -INFINITY;
  constexpr float kHuge = 1e30F;
  std::byte* statistics = a.memory.statistics + int64_t{blockIdx.x} * a.steps.statistics_bytes();
  if (a.steps.statistics_in_products) {
    float rest[] = {lse == -INFINITY ? -kHuge : -lse / a.scale, -delta}, terms[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      rest[i / 4] -= terms[i] = widen<Bf16>(round_pair<Bf16>(rest[i / 4], 0), 0);
    Pack<Bf16>::round(terms).store(statistics + index * kVectorBytes);
  } else {
    reinterpret_cast<float*>(statistics)[index] = lse == -INFINITY ? kHuge : lse * kLog2E;
    reinterpret_cast<float*>(statistics)[a.steps.queries + index] = delta;
  }
  if (threadIdx.x == 0) a.memory.turns[blockIdx.x] = 0;
  if (threadIdx.x == 0 && blockIdx.x == 0) *a.memory.ticket = 0;
}

struct FinishArgs {
  Heads dq;
  const float4* sums;
  int heads, halves;  // of a head
  bool halves_are_rows;
  float scale;
};

// A block for each half of a step. The last heads go first, because their sums are still in L2.
template <class T>
__global__ void __launch_bounds__(kThreads) attention_finish_dq_sm90(const FinishArgs a) {
  uint32_t block = gridDim.x - 1 - blockIdx.x;
  const float4* sums = a.sums + int64_t{block} * (kStepSums / 8);
  const int half = take_digit(block, a.halves), quad = threadIdx.x / 8;
  const Head at = head_at(block, a.heads);
  const int row = (a.halves_are_rows ? half : half / 2) * 64 + quad / 8 * 16 + quad % 8;
  const int chunk = (a.halves_are_rows ? 0 : half % 2 * 8) + threadIdx.x % 8;
  float upper[8], lower[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 x = sums[threadIdx.x % 8 * kGroupThreads + 4 * quad + i];
    upper[2 * i] = x.x * a.scale, upper[2 * i + 1] = x.y * a.scale;
    lower[2 * i] = x.z * a.scale, lower[2 * i + 1] = x.w * a.scale;
  }
  const Rows to = a.dq.from(at.batch, at.head, row, chunk);
  if (to.chunks > 0 && to.count > 0) Pack<T>::round(upper).store(to.first);
  if (to.chunks > 0 && to.count > 8) Pack<T>::round(lower).store(to.first + 8 * to.step);
}

int64_t count_steps(const Attention& op, Steps steps) {
  return op.q.shape[0] * op.q.shape[1] * divide_up(op.queries(), steps.queries);
}

}  // namespace

StepMemory prepare_steps(Launcher& on, const AttentionBackward& op, Steps steps) {
  const Attention& f = op.forward;
  const int64_t count = count_steps(f, steps);
  const StepMemory memory{on.reserve<float>(count * kStepSums),
                          on.reserve<std::byte>(count * steps.statistics_bytes()),
                          on.reserve<int>(count), on.reserve<uint32_t>(1)};
  const PrepareArgs args{f.out,       op.dout, f.lse, memory, steps, static_cast<int>(f.q.shape[1]),
                         f.desc.scale};
  with_half(f.q.dtype,
            [&]<class T>(T) { on.launch(attention_prepare_sm90<T>, count, kThreads, args); });
  return memory;
}

void finish_dq(Launcher& on, const AttentionBackward& op, Steps steps, const float* sums) {
  const Attention& f = op.forward;
  const FinishArgs args{op.dq,
                        reinterpret_cast<const float4*>(sums),
                        static_cast<int>(f.q.shape[1]),
                        static_cast<int>(2 * divide_up(f.queries(), steps.queries)),
                        steps.queries > 64,
                        f.desc.scale};
  with_half(f.q.dtype, [&]<class T>(T) {
    on.launch(attention_finish_dq_sm90<T>, 2 * count_steps(f, steps), kThreads, args);
  });
}

}  // namespace ht::cuda::sm90

// What backward needs to know of each query. Eight lanes take a row.
#include "kernels/attention/softmax_cuda.cuh"

namespace ht::cuda {
namespace {

constexpr int kThreads = 256, kTeam = 8, kRows = kThreads / kTeam;

struct Args {
  Heads out, dout;
  Strided<3> lse;
  float2* statistics;
  int heads;
};

template <class T>
__global__ void __launch_bounds__(kThreads) attention_statistics(const Args a) {
  uint32_t block = blockIdx.x;
  const int query = take_digit(block, ceil_div(a.out.length, kRows)) * kRows + threadIdx.x / kTeam;
  const int64_t batch_head = block;
  const int head = take_digit(block, a.heads), batch = block;
  const int chunks = query < a.out.length ? a.out.chunks : 0;
  float delta = 0;
#pragma unroll 2
  for (int chunk = threadIdx.x % kTeam; chunk < chunks; chunk += kTeam)
    delta = add_dot<T>(delta, a.out.from(batch, head, query, chunk).first,
                       a.dout.from(batch, head, query, chunk).first);
  delta = team_sum(delta, kTeam);
  if (chunks == 0 || threadIdx.x % kTeam != 0) return;
  // A query that sees no key gets weights of 0.
  const float lse = a.lse.element<float>(batch, head, query);
  a.statistics[batch_head * a.out.length + query] = {lse == -INFINITY ? lse : -lse * kLog2E,
                                                     -delta};
}

}  // namespace

const float2* prepare_statistics(Launcher& on, const AttentionBackward& op) {
  const Attention& f = op.forward;
  const Args args{f.out, op.dout, f.lse, on.reserve<float2>(f.lse.elements()),
                  static_cast<int>(f.q.shape[1])};
  with_float(f.q.dtype, [&]<class T>(T) {
    on.launch(attention_statistics<T>, f.q.shape[0] * args.heads * divide_up(f.queries(), kRows),
              kThreads, args);
  });
  return args.statistics;
}

}  // namespace ht::cuda

// Attention forward in half precision, for heads of up to 128.
//
// Maths    out = softmax(scale * q k^T + mask) v, and each row's log-sum-exp. Scores and sums are
//          fp32; the weights are rounded for the second product.
// Tile     128 queries a block; 4 warps, 32 queries each. Keys arrive in tiles of kKeys and are
//          consumed in steps of kStep. A head narrower than kDim is filled with zeros as it loads.
// Layout   Shared: 2 stages of K and V, and Q. A Q that moves to registers starts in stage 1.
// Order    A row's bits depend on its own query and on the keys, not on its position or neighbours.
#include "kernels/attention/softmax_cuda.cuh"

namespace ht::cuda {
namespace {

struct Forward40 {
  static constexpr int kDim = 40, kKeys = 64, kStep = 32, kBlocksPerSm = 3;
  static constexpr bool kQInRegisters = true;
};

struct Forward64 {
  static constexpr int kDim = 64, kKeys = 96, kStep = 32, kBlocksPerSm = 2;
  static constexpr bool kQInRegisters = true;
};

struct Forward64FewKeys {  // bound by memory latency, so registers are traded for resident blocks
  static constexpr int kDim = 64, kKeys = 80, kStep = 16, kBlocksPerSm = 4;
  static constexpr bool kQInRegisters = false;
};

struct Forward80 {
  static constexpr int kDim = 80, kKeys = 64, kStep = 32, kBlocksPerSm = 2;
  static constexpr bool kQInRegisters = true;
};

struct Forward128 {
  static constexpr int kDim = 128, kKeys = 64, kStep = 64, kBlocksPerSm = 2;
  static constexpr bool kQInRegisters = false;
};

constexpr int kThreads = 128, kQueries = 128;

template <class C>
struct Shared {
  using Layout = Tile<C::kDim / 8>;
  static constexpr int kV = C::kKeys * Layout::kPitch, kStageBytes = 2 * kV;
  static constexpr int kQ = (C::kQInRegisters ? 1 : 2) * kStageBytes;
  static constexpr int kBytes = std::max(2 * kStageBytes, kQ + kQueries * Layout::kPitch);
  static_assert(C::kKeys % C::kStep == 0 && kBytes <= kSharedLimit);
};

struct Args {
  Heads q, k, v, out;
  Strided<3> lse;
  Scoring scoring;
  int heads;
};

template <class T, class C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerSm) attention_forward(const Args a) {
  using S = Shared<C>;
  using Layout = typename S::Layout;
  constexpr int M = 2, N = C::kStep / 8;
  uint32_t block = blockIdx.x;
  const int first_query = take_digit(block, ceil_div(a.q.length, kQueries)) * kQueries;
  const int head = take_digit(block, a.heads), batch = block;
  const int warp_row = threadIdx.x / 32 * 16 * M;
  const uint32_t stages = dynamic_shared_base(), q_tile = stages + S::kQ;
  const Layout tile;

  RowCopier<Layout, C::kKeys, kThreads> k(a.k.from(batch, head, 0)), v(a.v.from(batch, head, 0));
  const auto copy_stage = [&](int stage) {
    k.copy_next(stages + stage * S::kStageBytes);
    v.copy_next(stages + stage * S::kStageBytes + S::kV);
    commit_copies();
  };
  const auto await_copies = [] {
    wait_copies<0>();
    __syncthreads();
  };
  RowCopier<Layout, kQueries, kThreads>(a.q.from(batch, head, first_query)).copy_next(q_tile);
  copy_stage(0);
  if constexpr (C::kQInRegisters) await_copies();
  const WarpRows<Layout, M, C::kQInRegisters> q(tile, q_tile + warp_row * Layout::kPitch);

  OnlineSoftmax<M> softmax;
  float out[M][Layout::kChunks][4] = {};
  const auto rescale = [&](const float(&factor)[M][2]) { scale_rows(out, factor); };
  int stage = 0, key = 0;

  // The tiles in which nothing is hidden.
  const int plain_keys = a.scoring.scales_first ? 0 : a.scoring.end_of_keys(first_query);
#pragma unroll 1
  for (; key + C::kKeys <= plain_keys; key += C::kKeys, stage ^= 1) {
    await_copies();
#pragma unroll
    for (int step = 0; step < C::kKeys; step += C::kStep) {
      const uint32_t rows = stages + stage * S::kStageBytes + step * Layout::kPitch;
      float scores[M][N][4] = {};
      add_dot_products<T>(scores, q, rows);
      if (step == 0) copy_stage(stage ^ 1);  // here, so that the copies issue under the products
      softmax.weigh(scores, a.scoring.scale, rescale);
      add_product<T>(tile, out, scores, rows + S::kV);
    }
  }

  // The rest have a loop of their own, which keeps masking out of the main one.
  const int end = a.scoring.end_of_keys(first_query + kQueries - 1);
#pragma unroll 1
  for (; key < end; stage ^= 1) {
    await_copies();
    if (key + C::kKeys < end) copy_stage(stage ^ 1);
#pragma unroll 1
    for (int step = 0; step < C::kKeys && key < end; step += C::kStep, key += C::kStep) {
      const uint32_t rows = stages + stage * S::kStageBytes + step * Layout::kPitch;
      float scores[M][N][4] = {};
      add_dot_products<T>(scores, q, rows);
      a.scoring.apply(scores, batch, head, first_query + warp_row, key);
      softmax.weigh(scores, a.scoring.scale_left(), rescale);
      add_product<T>(tile, out, scores, rows + S::kV);
    }
  }

  await_copies();  // Q's tile, which stages the output, may lie over keys still being read
  const int query = first_query + warp_row;
  softmax.finish(a.lse.at(batch, head, query), a.lse.steps[2], a.lse ? a.q.length - query : 0,
                 rescale);
  store_rows<T, Layout>(a.out.from(batch, head, query), out, q_tile + warp_row * Layout::kPitch);
}

}  // namespace

void attend_resident(Launcher& on, const Attention& op) {
  const Args args{op.q, op.k, op.v, op.out, op.lse, Scoring(op), static_cast<int>(op.q.shape[1])};
  const auto launch = [&]<class C>(C) {
    with_half(op.q.dtype, [&]<class T>(T) {
      on.launch(attention_forward<T, C>,
                op.q.shape[0] * args.heads * divide_up(op.queries(), kQueries), kThreads, args,
                Shared<C>::kBytes);
    });
  };
  const int64_t dim = widest_dim(op);
  if (dim <= 40) return launch(Forward40{});
  if (dim <= 64)
    return op.keys() <= Forward64FewKeys::kKeys ? launch(Forward64FewKeys{}) : launch(Forward64{});
  dim <= 80 ? launch(Forward80{}) : launch(Forward128{});
}

}  // namespace ht::cuda

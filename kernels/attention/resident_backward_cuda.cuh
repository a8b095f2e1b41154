// The parts of the resident backward kernel: its configurations, a block's place in its chain, and
// a warp's two shares of the work.
#pragma once

#include "kernels/attention/softmax_cuda.cuh"

namespace ht::cuda::backward {

// A warp holds kWarpKeys keys, takes kStep queries at once, and makes kDqRows x kDqColumns of dq.
struct Backward40 {
  static constexpr int kDim = 40, kWarps = 4, kWarpKeys = 32, kQueries = 128, kStep = 16;
  static constexpr int kDqRows = 32, kDqColumns = 40, kBlocksPerSm = 2;
  static constexpr bool kKInRegisters = true;
};

struct Backward64 {
  static constexpr int kDim = 64, kWarps = 4, kWarpKeys = 32, kQueries = 64, kStep = 16;
  static constexpr int kDqRows = 32, kDqColumns = 32, kBlocksPerSm = 2;
  static constexpr bool kKInRegisters = false;
};

struct Backward64FewKeys {
  static constexpr int kDim = 64, kWarps = 5, kWarpKeys = 16, kQueries = 80, kStep = 16;
  static constexpr int kDqRows = 16, kDqColumns = 64, kBlocksPerSm = 2;
  static constexpr bool kKInRegisters = true;
};

struct Backward80 {
  static constexpr int kDim = 80, kWarps = 8, kWarpKeys = 16, kQueries = 64, kStep = 32;
  static constexpr int kDqRows = 16, kDqColumns = 40, kBlocksPerSm = 1;
  static constexpr bool kKInRegisters = true;
};

struct Backward128 {
  static constexpr int kDim = 128, kWarps = 8, kWarpKeys = 16, kQueries = 64, kStep = 32;
  static constexpr int kDqRows = 32, kDqColumns = 32, kBlocksPerSm = 1;
  static constexpr bool kKInRegisters = false;
};

// For masks and causal attention, which need registers to spare.
struct Masked64 {
  static constexpr int kDim = 64, kWarps = 8, kWarpKeys = 16, kQueries = 64, kStep = 32;
  static constexpr int kDqRows = 16, kDqColumns = 32, kBlocksPerSm = 1;
  static constexpr bool kKInRegisters = true;
};

struct Masked128 {
  static constexpr int kDim = 128, kWarps = 8, kWarpKeys = 16, kQueries = 64, kStep = 16;
  static constexpr int kDqRows = 16, kDqColumns = 64, kBlocksPerSm = 1;
  static constexpr bool kKInRegisters = false;
};

template <class C>
struct Derived : C {
  static constexpr bool kMasked = std::is_same_v<C, Masked64> || std::is_same_v<C, Masked128>;
  using Layout = Tile<C::kDim / 8>;
  using DsLayout = Tile<C::kQueries / 8>;
  static constexpr int kThreads = 32 * C::kWarps, kKeys = C::kWarps * C::kWarpKeys;
  static constexpr int kDqRowWarps = C::kQueries / C::kDqRows;
  static constexpr int kSplitQueries = 4 * C::kQueries;

  // Byte offsets in shared memory. K is at 0, and V starts in the place of ds^T.
  static constexpr int kQ = kKeys * Layout::kPitch;
  static constexpr int kDout = kQ + C::kQueries * Layout::kPitch;
  static constexpr int kLse = kDout + C::kQueries * Layout::kPitch;
  static constexpr int kDelta = kLse + 4 * C::kQueries;
  static constexpr int kDs = kDelta + 4 * C::kQueries, kV = kDs;
  static constexpr int kSharedBytes = kDs + kKeys * std::max(DsLayout::kPitch, Layout::kPitch);
  static_assert(kDqRowWarps * (C::kDim / C::kDqColumns) == C::kWarps);
  static_assert(C::kQueries <= kThreads && kSharedBytes <= kSharedLimit);
};

// A chain is the key blocks of one split of one head.
struct Args {
  Heads q, k, v, dout, dq, dk, dv;
  const float2* statistics;
  Scoring by_key;
  float scale;
  int heads, key_blocks, splits, split_queries, chains;
  float* dq_sums;     // per tile of queries, in accumulator order; only with several key blocks
  float* split_sums;  // [chains, keys, dk then dv]; only with several splits
  int* counters;      // the next ticket, then each block's count of finished tiles
};

struct ChainLink {
  static constexpr int kGroup = 16;
  int chain, key_block;
  int* finished;  // this block's counter; its predecessor's is the one before
  bool first, last;
  int seen = 0;

  // Tickets run across kGroup chains before they run along one. Each link lags the one before it,
  // so the fewer links of a chain are resident together, the less they wait.
  HT_DEVICE ChainLink(const Args& a, uint32_t scratch) {
    int ticket = blockIdx.x;
    if (a.key_blocks > 1) {
      if (threadIdx.x == 0) store_shared4(scratch, atomicAdd(a.counters, 1));
      __syncthreads();
      ticket = load_shared4(scratch);
      __syncthreads();
    }
    ticket = __shfl_sync(kWholeWarp, ticket, 0);  // tells ptxas that a uniform register will do
    const int group_start = ticket / (kGroup * a.key_blocks) * kGroup;
    uint32_t rest = ticket - group_start * a.key_blocks;
    chain = group_start + take_digit(rest, min(kGroup, a.chains - group_start));
    key_block = rest;
    finished = a.counters + 1 + chain * a.key_blocks + key_block;
    first = key_block == 0;
    last = key_block + 1 == a.key_blocks;
  }

  // Call after the barrier that follows the additions.
  HT_DEVICE void publish(int tiles) const {
    if (!last && threadIdx.x == 32) store_release(finished, tiles);
  }

  // Call before the barrier that precedes the additions.
  HT_DEVICE void await(int tiles) {
    if (first || threadIdx.x != 0) return;
    while (seen < tiles) seen = load_acquire(finished - 1);
  }
};

// A warp's keys and values, and their gradients.
template <class T, class C>
struct KeyGradients {
  using Layout = typename C::Layout;
  using DsLayout = typename C::DsLayout;
  static constexpr int M = C::kWarpKeys / 16, N = C::kStep / 8;
  const WarpRows<Layout, M, C::kKInRegisters> k;
  const WarpRows<Layout, M, true> v;
  const uint32_t statistics_lane, ds_lane;
  float dk[M][Layout::kChunks][4] = {}, dv[M][Layout::kChunks][4] = {};

  HT_DEVICE KeyGradients(const Layout& tile, uint32_t shared, int warp_row)
      : k(tile, shared + warp_row * Layout::kPitch),
        v(tile, shared + C::kV + warp_row * Layout::kPitch),
        statistics_lane(pinned(lane_id() % 4 * 8)),
        ds_lane(pinned(DsLayout::offset(warp_row + lane_id() / 4, 0) + lane_id() % 4 * 4)) {}

  // Adds the stage's queries from `query` to `query + kStep - 1`, and leaves their ds^T in shared
  // memory. A query past the end is all zeros, and adds nothing. `score` is given the dot products,
  // and returns the scale that is still to be applied.
  template <class Score>
  HT_DEVICE void add_step(uint32_t shared, int query, Score score) {
    const uint32_t q = shared + C::kQ + query * Layout::kPitch;
    const uint32_t dout = shared + C::kDout + query * Layout::kPitch;
    float p[M][N][4] = {}, ds[M][N][4];
    add_dot_products<T>(p, k, q);
    const float scale = score(p);
    float2 lse[N], delta[N];
#pragma unroll
    for (int n = 0; n < N; ++n) {
      lse[n] = load_shared8(shared + C::kLse + 4 * (query + 8 * n) + statistics_lane);
      delta[n] = load_shared8(shared + C::kDelta + 4 * (query + 8 * n) + statistics_lane);
    }
    const auto at = [](const float2* pairs, int column) {
      return column % 2 ? pairs[column / 8].y : pairs[column / 8].x;
    };
    for_each_value(ds, [&](float& x, int, int, int column) { x = at(delta, column); });
    add_dot_products<T>(ds, v, dout);
    for_each_value(p, [&](float& x, int, int, int column) {
      x = exp2_flushed(fmaf(x, scale, at(lse, column)));
    });
    for_each_value(
        ds, [&](float& x, int m, int h, int column) { x *= p[m][column / 8][2 * h + column % 2]; });

#pragma unroll
    for (int n = 0; n < N; n += 2) {
      uint32_t weights[M][4];
      round_to_operands<T>(weights, p, n);
      add_weighted_rows<T>(k.tile, dv, weights, dout + 8 * n * Layout::kPitch);
      round_to_operands<T>(weights, ds, n);
      add_weighted_rows<T>(k.tile, dk, weights, q + 8 * n * Layout::kPitch);
#pragma unroll
      for (int m = 0; m < M; ++m)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          store_shared4(
              shared + C::kDs + DsLayout::moved(ds_lane, 16 * m + i % 2 * 8, query / 8 + n + i / 2),
              weights[m][i]);
    }
  }

  // Writes the first `valid` keys' gradients as rows of {dk, dv} in fp32.
  HT_DEVICE void store_split(float* rows, int valid) const {
    for_each_row<M>([&](int m, int h) {
      const int row = row_in_warp(m, h);
      if (row >= valid) return;
      float2* pairs = reinterpret_cast<float2*>(rows + row * 2 * C::kDim) + lane_id() % 4;
#pragma unroll
      for (int n = 0; n < Layout::kChunks; ++n) {
        pairs[4 * n] = {dk[m][n][2 * h], dk[m][n][2 * h + 1]};
        pairs[4 * n + C::kDim / 2] = {dv[m][n][2 * h], dv[m][n][2 * h + 1]};
      }
    });
  }
};

// A key past the end scores 0, which overflows p when lse is very negative; and infinity times its
// row of zeros would put NaN in dq. Clearing afterwards keeps predicates off the stores of ds^T.
template <class C>
HT_DEVICE void clear_missing_keys(uint32_t shared, int warp_row, int valid) {
  if (valid >= C::kKeys) return;
  constexpr int kPitch = C::DsLayout::kPitch;
  __syncwarp();
#pragma unroll 1
  for (int i = max(valid, warp_row) * kPitch + 4 * lane_id();
       i < (warp_row + C::kWarpKeys) * kPitch; i += 128)
    store_shared4(shared + C::kDs + i, 0);
}

// A warp's part of one tile's dq, over this block's keys.
template <class T, class C>
struct QueryGradient {
  static constexpr int M = C::kDqRows / 16, N = C::kDqColumns / 8;
  float dq[M][N][4] = {};

  HT_DEVICE QueryGradient(const typename C::Layout& tile, uint32_t shared, uint32_t ds_lane,
                          int chunk) {
#pragma unroll
    for (int key = 0; key < C::kKeys; key += 16) {
      uint32_t ds[M][4];
#pragma unroll
      for (int m = 0; m < M; ++m)
        load_matrices4_transposed(ds[m], shared + C::kDs + C::DsLayout::moved(ds_lane, key, 2 * m));
      add_weighted_rows<T>(tile, dq, ds, shared + key * C::Layout::kPitch, chunk);
    }
  }

  // Calls visit(value, its running sum). The sums lie so that each access of a warp is one line.
  template <class Visit>
  HT_DEVICE void with_sums(float* sums, Visit visit) {
    for_each_value(dq, [&](float& x, int m, int h, int column) {
      visit(x, sums + 32 * (4 * (m * N + column / 8) + 2 * h + column % 2) + lane_id());
    });
  }
};

}  // namespace ht::cuda::backward

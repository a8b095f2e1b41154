// Attention backward on Hopper, for heads of up to 128.
//
// Maths    p = exp(scale * q k^T + a bias for each key - lse), ds = p * (dout v^T - delta);
//          dv = p^T dout, dk = scale * ds^T q, dq = scale * ds k. Sums are fp32; p and ds are
//          rounded.
// Tile     128 keys of one head, 64 for each computing warpgroup, against all queries, a step at a
//          time. p and ds are made transposed, so that they are register operands of dv and dk.
// dq       ds goes through shared memory. One step later, so that neither waits for the other, each
//          warpgroup computes a 64x64 half of that step's dq. Two adding threads take the steps in
//          turn, and add them to fp32 sums in global memory with bulk reductions.
// Order    A counter for each head and step admits the tiles of keys in ascending order; the first
//          stores and the others add. Tiles are handed out by ticket, and a tile waits only for a
//          lower ticket, whose block is running or finished. So no block needs another to be
//          scheduled. Tickets weave through several heads, which spaces out the tiles of one.
#include "kernels/attention/backward_sm90.cuh"

namespace ht::cuda::sm90 {
namespace {

constexpr int kWarps = 8, kAdders = 2, kThreads = 3 * kGroupThreads;
constexpr int kDqBytes = 4 * kStepSums;

// Shared memory: k, v, and then two slots each of q with dout, of ds, of statistics and of dq. The
// statistics must not come last: compute-sanitizer counts a NarrowOperand as twice its size.
template <int kDim, bool kMasked>
struct Layout {
  static constexpr int kStep = Steps(kDim, kMasked).queries;
  static constexpr bool kStatisticsInProducts = Steps(kDim, kMasked).statistics_in_products;
  static constexpr int kKeyBytes = 2 * kTileKeys * kDim, kQueryBytes = 2 * kStep * kDim;
  static constexpr int kDsBytes = 2 * kTileKeys * kStep;
  static constexpr int kStatisticsBytes = Steps(kDim, kMasked).statistics_bytes();
  static constexpr int kStagesAt = 2 * kKeyBytes, kDsAt = kStagesAt + 4 * kQueryBytes;
  static constexpr int kStatisticsAt = kDsAt + 2 * kDsBytes;
  static constexpr int kDqAt = kStatisticsAt + 2 * kStatisticsBytes;
  static constexpr int kTileAt = kDqAt + kAdders * kDqBytes, kBarriersAt = kTileAt + 8;
  static constexpr int kSharedBytes = kBarriersAt + 16 * (1 + 2 + kAdders) + Watchdog::kBytes;
  static_assert(kSharedBytes <= kSharedLimit);
};

struct Args {
  TensorMap q, k, v, dout, dk, dv;
  StepMemory memory;
  const float* key_biases;
  uint32_t heads, flat_heads, key_tiles, woven_heads;
  int keys, steps;
  float scale, scale_log2;
};

struct Tile {
  int flat_head, index;  // flat_head is -1 after the last tile
};

// What a lane knows of its tile's keys.
struct Keys {
  bool past_the_end;  // the key whose ds it addresses
  float biases[2];    // of its accumulators' two rows
};

template <class T, int kDim, bool kMasked>
struct Block {
  using L = Layout<kDim, kMasked>;
  static constexpr int kStep = L::kStep;

  const Args& a;
  const uint32_t base = tile_base(), key_tile = base, value_tile = base + L::kKeyBytes;
  Ring<1> tiles{base + L::kBarriersAt};
  Ring<2> stages{tiles.end()};
  Ring<kAdders> dq_slots{stages.end()};
  const Watchdog watchdog{dq_slots.end()};
  uint32_t meetings = 0;

  HT_DEVICE Tile& current_tile() const {
    return *reinterpret_cast<Tile*>(tile_memory() + L::kTileAt);
  }
  HT_DEVICE uint32_t query_tile(Ring<2> at) const {
    return base + L::kStagesAt + at.slot * 2 * L::kQueryBytes;
  }
  HT_DEVICE uint32_t dout_tile(Ring<2> at) const { return query_tile(at) + L::kQueryBytes; }
  HT_DEVICE uint32_t statistics(Ring<2> at) const {
    return base + L::kStatisticsAt + at.slot * L::kStatisticsBytes;
  }
  HT_DEVICE uint32_t ds_tile(int step) const { return base + L::kDsAt + (step & 1) * L::kDsBytes; }
  HT_DEVICE uint32_t dq_tile(Ring<kAdders> at) const {
    return base + L::kDqAt + at.slot * kDqBytes;
  }
  HT_DEVICE int64_t entry(Tile tile, int step) const {
    return int64_t{tile.flat_head} * a.steps + step;
  }

  HT_DEVICE void init() const {
    tiles.init(1, kWarps + kAdders);
    stages.init(1, kWarps);
    dq_slots.init(kWarps, 1);
    watchdog.init(kWarps + kAdders);
  }

  HT_DEVICE Tile take_ticket() const {
    const uint32_t ticket = atomicAdd(a.memory.ticket, 1);
    if (ticket >= a.flat_heads * a.key_tiles) return {-1, 0};
    const uint32_t first = ticket / (a.woven_heads * a.key_tiles) * a.woven_heads;
    const uint32_t woven = min(a.woven_heads, a.flat_heads - first);
    const uint32_t rest = ticket - first * a.key_tiles;
    return {static_cast<int>(first + rest % woven), static_cast<int>(rest / woven)};
  }

  HT_DEVICE void load() {
    while (true) {
      const auto slot = tiles.next_empty_or_trap();
      const Tile tile = current_tile() = take_ticket();
      if (tile.flat_head < 0) {
        barrier_arrive(slot.full());
        return watchdog.outlive();
      }
      const Head head = head_at(tile.flat_head, a.heads);
      barrier_expect(slot.full(), 2 * L::kKeyBytes);
      load_tile<kTileKeys, kDim>(key_tile, a.k, head, tile.index * kTileKeys, slot.full());
      load_tile<kTileKeys, kDim>(value_tile, a.v, head, tile.index * kTileKeys, slot.full());
#pragma unroll 1
      for (int step = 0; step < a.steps; ++step) {
        const auto at = stages.next_to_fill(2 * L::kQueryBytes + L::kStatisticsBytes);
        load_tile<kStep, kDim>(query_tile(at), a.q, head, step * kStep, at.full());
        load_tile<kStep, kDim>(dout_tile(at), a.dout, head, step * kStep, at.full());
        bulk_load(statistics(at), a.memory.statistics + entry(tile, step) * L::kStatisticsBytes,
                  L::kStatisticsBytes, at.full());
      }
    }
  }

  // Waiting for the copy is not enough: on an H100, with relaxed accesses to the counter and no
  // proxy fences, dq came out wrong.
  HT_DEVICE void add_dq(int adder) {
    while (true) {
      const auto slot = tiles.next_full();
      const Tile tile = current_tile();
      if (tile.flat_head < 0) return watchdog.leave(true);
      barrier_arrive(slot.empty());
#pragma unroll 1
      for (int step = 0; step < a.steps; ++step) {
        const auto at = dq_slots.next();
        if (at.slot != adder) continue;
        int* turn = a.memory.turns + entry(tile, step);
        float* sums = a.memory.dq_sums + entry(tile, step) * kStepSums;
        while (load_acquire(turn) != tile.index) {
        }
        fence_async_global();
        barrier_wait(at.full(), at.parity);
        if (tile.index == 0)
          bulk_store(sums, dq_tile(at), kDqBytes);
        else
          bulk_add(sums, dq_tile(at), kDqBytes);
        commit_stores();
        wait_stores_read();
        barrier_arrive(at.empty());
        wait_stores_written();
        fence_async_global();
        store_release(turn, tile.index + 1);
      }
    }
  }

  // The warpgroups meet once a step, loosely. A signal says "my ds is written, and I have finished
  // reading the one before". Barriers alternate, because one group can be two signals ahead.
  HT_DEVICE void signal_other(int group) {
    named_arrive(1 + 2 * (1 - group) + (meetings & 1), 2 * kGroupThreads);
  }
  HT_DEVICE void await_other(int group) {
    named_sync(1 + 2 * group + (meetings++ & 1), 2 * kGroupThreads);
  }

  // A half is 64 of the step's queries if there are 128, and otherwise 64 of the 128 columns.
  HT_DEVICE void start_dq(float (&dq)[32], int group, int step) const {
    const uint32_t half = group * kTileKeys * kRowBytes;
    multiply<T, 64, kTileKeys>(dq, summing_rows<kTileKeys>(ds_tile(step) + (kStep > 64 ? half : 0)),
                               summing_rows<kTileKeys>(key_tile + (kStep > 64 ? 0 : half)), false);
    wgmma_commit();
  }

  template <int kPending>
  HT_DEVICE void hand_over_dq(float (&dq)[32], int group) {
    const auto at = dq_slots.next_empty();
    wgmma_wait<kPending>(dq);
    const uint32_t first = dq_tile(at) + group * kDqBytes / 2 + threadIdx.x % kGroupThreads * 16;
#pragma unroll
    for (int i = 0; i < 32; i += 4)
      store_shared16(first + i * 4 * kGroupThreads, {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
    fence_async_shared();
    __syncwarp();
    barrier_arrive_warp(at.full());
  }

  // Starts the transposed scores and dp of this warpgroup's keys, committed separately.
  HT_DEVICE void start_scores(int group, Ring<2> at, float (&scores)[kStep / 2],
                              float (&dp)[kStep / 2]) const {
    const int offset = 64 * group * kRowBytes;
    constexpr uint32_t kOnes = 0x3f803f80;
    const uint32_t low = lane_id() % 4 < 2 ? kOnes : 0, high = low ^ kOnes;
    uint32_t pick_lse[] = {low, low, 0, 0}, pick_delta[] = {high, high, 0, 0};
    const auto start = [&](float* d, uint32_t keys, uint32_t queries, const uint32_t* pick) {
      multiply<T, kStep, kDim>(d, summing_columns<kTileKeys>(keys + offset),
                               summing_columns<kStep>(queries), false);
      if constexpr (L::kStatisticsInProducts)  // in bf16 always, for its range
        multiply<Bf16, kStep, 16>(d, pick, NarrowOperand{statistics(at)});
      wgmma_commit();
    };
    if constexpr (L::kStatisticsInProducts) pin(pick_lse), pin(pick_delta);
    wgmma_begin();
    start(scores, key_tile, query_tile(at), pick_lse);
    start(dp, value_tile, dout_tile(at), pick_delta);
  }

  HT_DEVICE void compute_weights(int group, Ring<2> at, const Keys& keys,
                                 uint32_t (&weights)[kStep / 4], uint32_t (&ds)[kStep / 4]) const {
    // Pair i serves four accumulator elements. As many as registers allow are loaded early.
    constexpr int kPairs = kStep / 8, kEarlyPairs = kMasked ? 4 : 8;
    const auto statistic_pair = [&](int i) {
      if constexpr (L::kStatisticsInProducts)
        return float2{};
      else
        return load_shared8_here(statistics(at) + lane_id() % 4 * 8 + 32 * i);
    };
    float2 early_lse[kEarlyPairs];
#pragma unroll
    for (int i = 0; i < kEarlyPairs; ++i) early_lse[i] = statistic_pair(i);

    float s[kStep / 2], dp[kStep / 2];
    start_scores(group, at, s, dp);
    wgmma_wait<1>(s);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 pair = i < kEarlyPairs ? early_lse[i] : statistic_pair(i);
#pragma unroll
      for (int j = 4 * i; j < 4 * i + 4; ++j) {
        const float lse = j % 2 ? pair.y : pair.x;
        s[j] = exp2_flushed(kMasked ? fmaf(s[j], a.scale_log2, keys.biases[j / 2 % 2]) - lse
                                    : fmaf(s[j], a.scale_log2, -lse));
      }
    }
    wgmma_wait<0>(dp);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 delta = statistic_pair(kPairs + i);
#pragma unroll
      for (int j = 4 * i; j < 4 * i + 4; j += 2) {
        if constexpr (!L::kStatisticsInProducts) dp[j] -= delta.x, dp[j + 1] -= delta.y;
        weights[j / 2] = round_pair<T>(s[j], s[j + 1]);
        ds[j / 2] = round_pair<T>(s[j] * dp[j], s[j + 1] * dp[j + 1]);
      }
    }
  }

  template <bool kFirst>
  HT_DEVICE void compute_step(int warp, int step, const Keys& keys, float (&dk)[kDim / 2],
                              float (&dv)[kDim / 2]) {
    const int group = warp / 4;
    const auto at = stages.next_full();
    uint32_t weights[kStep / 4], ds[kStep / 4];
    compute_weights(group, at, keys, weights, ds);

    await_other(group);
    const uint32_t rows = ds_tile(step) + kWarpRows * warp * kRowBytes;
#pragma unroll
    for (int i = 0; i < kStep / 16; ++i)
      store_matrices4(fragment_address<kTileKeys>(rows, i), ds + 4 * i);
    // Such a key scores 0, so its weight can be infinite, and dq would become NaN.
    if (!kMasked && keys.past_the_end) {
#pragma unroll
      for (int i = 0; i < kStep / 16; ++i) store_shared16(fragment_address<kTileKeys>(rows, i), {});
    }

    float dq[32];
    wgmma_begin(weights, ds, dk, dv);
    if constexpr (!kFirst) start_dq(dq, group, step - 1);
    multiply<T, kDim, kStep>(dv, weights, summing_rows<kStep>(dout_tile(at)));
    multiply<T, kDim, kStep>(dk, ds, summing_rows<kStep>(query_tile(at)));
    wgmma_commit();
    if constexpr (kFirst)
      fence_async_shared();
    else
      hand_over_dq<1>(dq, group);  // its fence covers ds too
    signal_other(group);
    wgmma_wait<0>(weights, ds, dk, dv);
    barrier_arrive_warp(at.empty());
  }

  HT_DEVICE void compute(int warp) {
    const int group = warp / 4, warp_offset = kWarpRows * warp * kRowBytes;
    while (true) {
      const auto slot = tiles.next_full();
      const Tile tile{uniform(current_tile().flat_head), uniform(current_tile().index)};
      if (tile.flat_head < 0) return watchdog.leave();
      const int row = tile.index * kTileKeys + kWarpRows * warp;
      Keys keys{row + lane_id() % 16 >= a.keys};
      if constexpr (kMasked) {
        const float* biases =
            a.key_biases + int64_t{tile.flat_head} * a.key_tiles * kTileKeys + row;
        for (int h = 0; h < 2; ++h) keys.biases[h] = biases[row_in_warp(0, h)];
      }

      float dk[kDim / 2] = {}, dv[kDim / 2] = {}, dq[32];
      signal_other(group);
      compute_step<true>(warp, 0, keys, dk, dv);
#pragma unroll 1
      for (int step = 1; step < a.steps; ++step) compute_step<false>(warp, step, keys, dk, dv);
      await_other(group);
      wgmma_begin();
      start_dq(dq, group, a.steps - 1);
      hand_over_dq<0>(dq, group);

      // dk and dv leave through the tiles of k and v, once both groups have finished with those.
      signal_other(group);
      await_other(group);
      stage_rows<T, kTileKeys>(key_tile + warp_offset, dk, {a.scale, a.scale});
      stage_rows<T, kTileKeys>(value_tile + warp_offset, dv, {1, 1});
      send_staged([&] {
        const Head head = head_at(tile.flat_head, a.heads);
        store_tile<kTileKeys, kDim>(a.dk, head, row, key_tile + warp_offset);
        store_tile<kTileKeys, kDim>(a.dv, head, row, value_tile + warp_offset);
      });
      wait_stores_read();
      barrier_arrive_warp(slot.empty());
    }
  }
};

template <class T, int kDim, bool kMasked>
__global__ void __launch_bounds__(kThreads, 1)
    attention_backward_sm90(const __grid_constant__ Args a) {
  Block<T, kDim, kMasked> block{a};
  init_barriers([&] { block.init(); });
  const int warp = warp_id(), helper = warp - kWarps;
  if (helper >= 0) {
    shrink_registers<24>();
    if (helper < kAdders && elect_one())
      block.add_dq(helper);
    else if (helper == kAdders && elect_one())
      block.load();
  } else {
    grow_registers<240>();
    block.compute(warp);
  }
}

template <int kDim, bool kMasked>
void launch(Launcher& on, const AttentionBackward& op) {
  using L = Layout<kDim, kMasked>;
  const Attention& f = op.forward;
  const int64_t flat_heads = f.q.shape[0] * f.q.shape[1],
                key_tiles = divide_up(f.keys(), kTileKeys);
  const int64_t steps = divide_up(f.queries(), L::kStep);
  const int tiles = narrow(flat_heads * key_tiles, "the tile count");
  // As many heads as keep their q, dout and sums in 20 MiB of L2, but at least 8.
  const int64_t woven =
      std::max<int64_t>((20 << 20) / (steps * (2 * L::kQueryBytes + kDqBytes)), 8);
  const Args args{map_rows(on, f.q, L::kStep),
                  map_rows(on, f.k, kTileKeys),
                  map_rows(on, f.v, kTileKeys),
                  map_rows(on, op.dout, L::kStep),
                  map_rows(on, op.dk, kWarpRows),
                  map_rows(on, op.dv, kWarpRows),
                  prepare_steps(on, op, {kDim, kMasked}),
                  prepare_key_biases(on, f, kTileKeys),
                  static_cast<uint32_t>(f.q.shape[1]),
                  static_cast<uint32_t>(flat_heads),
                  static_cast<uint32_t>(key_tiles),
                  static_cast<uint32_t>(std::min(woven, flat_heads)),
                  static_cast<int>(f.keys()),
                  static_cast<int>(steps),
                  f.desc.scale,
                  f.desc.scale * kLog2E};
  with_half(f.q.dtype, [&]<class T>(T) {
    on.launch(attention_backward_sm90<T, kDim, kMasked>, persistent_blocks(on, tiles), kThreads,
              args, L::kSharedBytes);
  });
  finish_dq(on, op, {kDim, kMasked}, args.memory.dq_sums);
}

}  // namespace

void attend_backward(Launcher& on, const AttentionBackward& op) {
  if (widest_dim(op.forward) > 64)
    return op.forward.mask ? launch<128, true>(on, op) : launch<128, false>(on, op);
  op.forward.mask ? launch<64, true>(on, op) : launch<64, false>(on, op);
}

}  // namespace ht::cuda::sm90

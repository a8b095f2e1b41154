// Attention forward on Hopper, for heads of up to 128.
//
// Maths    out = softmax(scale * q k^T + a bias for each key) v, and each row's log-sum-exp. Scores
//          and sums are fp32; the weights are rounded for the second product.
// Tile     A persistent block takes 64 queries for each computing warpgroup. One thread of a
// further
//          warpgroup starts every load. Columns past the head dim load as zeros.
// Step     A warpgroup starts the next block's q k^T and this block's p v, waits for both, and does
//          the softmax while the other warpgroups multiply; they need no barrier to take turns.
//          Steps run on across tiles: a tile's last p v goes with the next tile's first q k^T.
// Layout   Shared: a stage holds the k and v of one step. A warp's rows of q later stage its
// output. Order    Blocks of keys go from last to first, so the ragged one is masked outside the
// main loop.
//          A row's bits depend on its own query and on the keys, not on its position or neighbours.
#include "kernels/attention/softmax_sm90.cuh"

namespace ht::cuda::sm90 {
namespace {

template <int Dim, int Groups, int Keys, int Stages, int QuerySlots>
struct Config {
  static constexpr int kDim = Dim, kKeys = Keys, kStages = Stages, kQuerySlots = QuerySlots;
  static constexpr int kRows = 64 * Groups, kWarps = 4 * Groups;
  static constexpr int kThreads = kGroupThreads * (Groups + 1);
  static constexpr int kLoaderRegisters = 32, kRegisters = Groups == 3 ? 160 : 112;
  static constexpr int kQueryBytes = 2 * kRows * Dim, kKeyBytes = 2 * Keys * Dim;
  static constexpr int kStagesAt = QuerySlots * kQueryBytes;
  static constexpr int kBarriersAt = kStagesAt + Stages * 2 * kKeyBytes;
  static constexpr int kSharedBytes = kBarriersAt + 16 * (Stages + QuerySlots) + Watchdog::kBytes;
  static_assert(kSharedBytes <= kSharedLimit && QuerySlots >= 2 && (Groups == 3 || Groups == 4));
};

struct Head64 : Config<64, 4, 64, 6, 2> {};
struct Head128 : Config<128, 3, 80, 3, 2> {};
// With one block of keys the kernel is bound by memory, and needs more queries in flight.
struct Head64FewKeys : Config<64, 3, 80, 4, 4> {};

struct Args {
  TensorMap q, k, v, out;
  Strided<3> lse;
  const float* key_biases;
  int heads, queries, keys, tiles_per_head, tiles;
  float scale;  // in units of log2
};

template <class T, class C, bool kMasked>
struct Block {
  using Stages = Ring<C::kStages>;
  using Queries = Ring<C::kQuerySlots>;
  using Weights = Softmax<T, C::kKeys>;

  struct Tile {
    Head head;
    int row;
  };

  const Args& a;
  const uint32_t base = tile_base();
  const int key_blocks = ceil_div(a.keys, C::kKeys);
  Stages stages{base + C::kBarriersAt};
  Queries queries{stages.end()};
  const Watchdog watchdog{queries.end()};

  HT_DEVICE uint32_t query_tile(Queries at) const { return base + at.slot * C::kQueryBytes; }
  HT_DEVICE uint32_t key_tile(Stages at) const {
    return base + C::kStagesAt + at.slot * 2 * C::kKeyBytes;
  }
  HT_DEVICE uint32_t value_tile(Stages at) const { return key_tile(at) + C::kKeyBytes; }

  HT_DEVICE Tile locate(uint32_t index) const {
    const int row = take_digit(index, a.tiles_per_head) * C::kRows;
    return {head_at(index, a.heads), row};
  }

  HT_DEVICE void init() const {
    stages.init(1, C::kWarps);
    queries.init(1, C::kWarps);
    watchdog.init(C::kWarps);
  }

  // A block of -1 is left out: the very first step has no values, and the very last no keys.
  HT_DEVICE void load_stage(Head key_head, int key_block, Head value_head, int value_block) {
    const Stages at = stages.next_to_fill(((key_block >= 0) + (value_block >= 0)) * C::kKeyBytes);
    if (key_block >= 0)
      load_tile<C::kKeys, C::kDim>(key_tile(at), a.k, key_head, key_block * C::kKeys, at.full());
    if (value_block >= 0)
      load_tile<C::kKeys, C::kDim>(value_tile(at), a.v, value_head, value_block * C::kKeys,
                                   at.full());
  }

  HT_DEVICE void load() {
    Head previous{};
    for (int index = blockIdx.x; index < a.tiles; index += gridDim.x) {
      const Tile tile = locate(index);
      load_stage(tile.head, key_blocks - 1, previous, index == blockIdx.x ? -1 : 0);
      const Queries at = queries.next_to_fill(C::kQueryBytes);
      load_tile<C::kRows, C::kDim>(query_tile(at), a.q, tile.head, tile.row, at.full());
#pragma unroll 1
      for (int block = key_blocks - 1; block > 0; --block)
        load_stage(tile.head, block - 1, tile.head, block);
      previous = tile.head;
    }
    load_stage(previous, -1, previous, 0);
    watchdog.outlive();
  }

  template <bool kScores, bool kValues>
  HT_DEVICE void step(int warp, Queries query, Weights& softmax, float (&out)[C::kDim / 2]) {
    const Stages at = stages.next_full();
    const auto rows = summing_columns<C::kRows>(query_tile(query) + warp / 4 * 64 * kRowBytes);
    const auto keys = summing_columns<C::kKeys>(key_tile(at));
    const auto values = summing_rows<C::kKeys>(value_tile(at));
    if constexpr (kValues) pin(out), pin(softmax.weights);
    wgmma_begin();
    if constexpr (kScores) multiply<T, C::kKeys, C::kDim>(softmax.scores, rows, keys, false);
    if constexpr (kValues) multiply<T, C::kDim, C::kKeys>(out, softmax.weights, values);
    wgmma_commit();
    wgmma_wait<0>(softmax.scores);
    if constexpr (kValues) pin(out), pin(softmax.weights);
    barrier_arrive_warp(at.empty());
  }

  HT_DEVICE void store(int warp, Tile tile, Queries staging, const Weights& softmax,
                       const float (&out)[C::kDim / 2]) const {
    const int row = tile.row + kWarpRows * warp;
    const uint32_t rows = query_tile(staging) + kWarpRows * warp * kRowBytes;
    float inverse[2];
    softmax.finish(inverse, a.lse, tile.head, row, a.queries);
    stage_rows<T, C::kRows>(rows, out, inverse);
    send_staged([&] { store_tile<C::kRows, C::kDim>(a.out, tile.head, row, rows); });
  }

  HT_DEVICE void compute(int warp) {
    Weights softmax(kMasked ? 1 : a.scale);
    float out[C::kDim / 2];
    Queries query = queries.next_full(), staging = query;
    step<true, false>(warp, query, softmax, out);
    for (int index = blockIdx.x; index < a.tiles; index += gridDim.x) {
      const float* biases =
          a.key_biases + int64_t{index / a.tiles_per_head + 1} * key_blocks * C::kKeys;
      if constexpr (kMasked)
        softmax.scale_and_add(a.scale, biases -= C::kKeys);
      else
        softmax.hide_past(a.keys - (key_blocks - 1) * C::kKeys);
      softmax.start();
      if (index != blockIdx.x) {  // the previous tile's output has had time to leave
        wait_stores_read();
        barrier_arrive_warp(staging.empty());
      }
#pragma unroll
      for (float& value : out) value = 0;
#pragma unroll 1
      for (int block = key_blocks - 1; block > 0; --block) {
        step<true, true>(warp, query, softmax, out);
        if constexpr (kMasked) softmax.scale_and_add(a.scale, biases -= C::kKeys);
        softmax.update(out);
      }
      staging = query;
      if (index + gridDim.x < a.tiles) {
        query = queries.next_full();
        step<true, true>(warp, query, softmax, out);
      } else {
        step<false, true>(warp, query, softmax, out);
      }
      store(warp, locate(index), staging, softmax, out);
    }
    wait_stores_read();
    watchdog.leave();
  }
};

template <class T, class C, bool kMasked>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_forward_sm90(const __grid_constant__ Args a) {
  Block<T, C, kMasked> block{a};
  init_barriers([&] { block.init(); });
  const int warp = warp_id();
  if (warp >= C::kWarps) {
    shrink_registers<C::kLoaderRegisters>();
    if (warp == C::kWarps && elect_one()) block.load();
  } else {
    grow_registers<C::kRegisters>();
    block.compute(warp);
  }
}

template <class C, bool kMasked>
void launch(Launcher& on, const Attention& op) {
  const int tiles_per_head = divide_up(op.queries(), C::kRows);
  const Args args{map_rows(on, op.q, C::kRows),
                  map_rows(on, op.k, C::kKeys),
                  map_rows(on, op.v, C::kKeys),
                  map_rows(on, op.out, kWarpRows),
                  op.lse,
                  prepare_key_biases(on, op, C::kKeys),
                  static_cast<int>(op.q.shape[1]),
                  static_cast<int>(op.queries()),
                  static_cast<int>(op.keys()),
                  tiles_per_head,
                  narrow(op.q.shape[0] * op.q.shape[1] * tiles_per_head, "the tile count"),
                  op.desc.scale * kLog2E};
  with_half(op.q.dtype, [&]<class T>(T) {
    on.launch(attention_forward_sm90<T, C, kMasked>, persistent_blocks(on, args.tiles), C::kThreads,
              args, C::kSharedBytes);
  });
}

}  // namespace

void attend(Launcher& on, const Attention& op) {
  if (widest_dim(op) > 64)
    return op.mask ? launch<Head128, true>(on, op) : launch<Head128, false>(on, op);
  if (op.mask) return launch<Head64FewKeys, true>(on, op);  // it has the registers to spare
  op.keys() <= Head64FewKeys::kKeys ? launch<Head64FewKeys, false>(on, op)
                                    : launch<Head64, false>(on, op);
}

}  // namespace ht::cuda::sm90

// Correlation on Hopper: forward, and the input gradient.
//
// Maths    Implicit GEMM: y[k, pixel] = sum over (tap, c) of w[k, tap, c] * x[pixel + tap, c].
// Tile     64 filters by up to 256 pixels, for one warpgroup. A block's two warpgroups take turns
// at
//          the tensor cores, so each epilogue hides under the next tile. One warp streams weights,
//          a chunk of one tap a step. Another loads a patch that serves all taps: a tap is only an
//          offset in the descriptor. For 96 filters the operands swap.
// Layout   Shared: a pixel is one swizzled row, in the order [column][image][row]. So the eight
// rows
//          of a column are one of wgmma's groups, and groups are evenly spaced. Weights are read
//          where they lie, with either channels or filters contiguous.
// Order    Chunk of channels, frame tap, tap, channel: the same at every position, so a banded
// image
//          matches the whole bit for bit.
#pragma once

#include "kernels/conv/epilogue_sm90.cuh"

namespace ht::cuda::sm90 {

constexpr int kComputingWarps = 8, kCorrelationThreads = 32 * (kComputingWarps + 2);

template <class T, class S, class Taps, bool kFiltersContiguous>
struct Correlator {
  using L = TileLayout<S, Taps>;
  using Weights = Ring<L::kWeightSlots>;
  using Patches = Ring<L::kPatchSlots>;
  static constexpr bool kNine = std::is_same_v<Taps, NineTaps>;
  static constexpr int kTurnBarrier = 1, kStoreBarrier = 3;  // named; one of each a warpgroup

  const CorrelationArgs& a;
  const uint32_t base = tile_base();
  const Watchdog watchdog{base + L::kWatchdogAt};

  HT_DEVICE uint32_t weights(Weights at) const {
    return base + L::kWeightsAt + at.slot * L::kWeightBytes;
  }
  HT_DEVICE uint32_t patch(Patches at) const { return base + at.slot * L::kPatchBytes; }
  HT_DEVICE uint32_t output_barrier(int group) const {
    return base + L::kOutputBarriersAt + 8 * group;
  }
  HT_DEVICE bool has_turn(int turn) const { return blockIdx.x + turn * gridDim.x < a.items.count; }
  HT_DEVICE Tile tile_at(int turn) const {
    return tile_of<S>(a.items, blockIdx.x + turn * gridDim.x);
  }

  HT_DEVICE void init() const {
    Weights(base + L::kWeightBarriersAt).init(1, 4);
    Patches(base + L::kPatchBarriersAt).init(1, 4);
    for (int group = 0; group < 2; ++group) barrier_init(output_barrier(group), 1);
    watchdog.init(kComputingWarps);
  }

  // Calls load(tile, first channel, frame tap) for each chunk of this block's work.
  template <class Load>
  HT_DEVICE void for_each_chunk(const Load& load) const {
    for (int turn = 0; has_turn(turn); ++turn) {
      const Tile tile = tile_at(turn);
      for (int channel = 0; channel < a.channels; channel += S::kChunk)
#pragma unroll 1
        for (int frame = 0; frame < a.depth; ++frame) load(tile, channel, frame);
    }
  }

  HT_DEVICE void load_weights() const {
    Weights ring(base + L::kWeightBarriersAt);
    for_each_chunk([&](const Tile& tile, int channel, int frame) {
#pragma unroll 1
      for (int i = 0; i < a.step_count; ++i) {
        const Weights at = ring.next_to_fill(L::kWeightBytes);
        load_box(weights(at), a.w, at.full(), kFiltersContiguous ? tile.filter : channel,
                 kFiltersContiguous ? channel : tile.filter, a.steps[i].s, a.steps[i].r,
                 a.first_frame_tap + frame * a.frame_tap_step);
      }
    });
    watchdog.outlive();
  }

  HT_DEVICE void load_patches() const {
    Patches ring(base + L::kPatchBarriersAt);
    for_each_chunk([&](const Tile& tile, int channel, int frame) {
#pragma unroll 1
      for (int parity = 0; parity < a.stride * a.stride; ++parity) {
        const Patches at =
            ring.next_to_fill(L::offset(0, (S::kColumns >> tile.is_half) + L::kHalo));
        load_box(patch(at), a.x[tile.is_half], at.full(), channel,
                 tile.row * a.stride - a.pad_top + parity / 2, tile.image + frame - a.pad_front,
                 tile.column * a.stride - a.pad_left + parity % 2);
      }
    });
  }

  template <int kBlocks, int kCount>
  static HT_DEVICE void start_products(float (&sums)[kBlocks][kCount], uint32_t weights,
                                       uint32_t patch, int offset) {
    constexpr Sum kWeightSum = kFiltersContiguous ? Sum::over_rows : Sum::over_columns;
    const Operand<kWeightSum, L::kPixelBytes> w(weights, 0);
    const auto x = Operand<Sum::over_columns, L::kPixelBytes>(patch, 0, L::kColumnBytes) + offset;
    if constexpr (S::kPixelsAreRows) {
#pragma unroll
      for (int term = 0; term < S::kChunk; term += 16)
#pragma unroll
        for (int m = 0; m < kBlocks; ++m)
          multiply<T, S::kFilters, 16>(sums[m], x + (2 * term + L::offset(0, 8 * m)), w + 2 * term);
    } else {
      multiply<T, 2 * kCount, S::kChunk>(sums[0], w, x);
    }
  }

  // The main loop. Calls midway() once, after the first chunk.
  template <int kBlocks, int kCount, class Midway>
  HT_DEVICE void add_products(int turn, float (&sums)[kBlocks][kCount],
                              const Midway& midway) const {
    const int steps = kNine ? 9 : a.step_count, patches_each = kNine ? 1 : a.stride * a.stride;
    // Where the other warpgroup's tiles will have left the rings.
    const auto position = [&](uint32_t each, uint32_t lap) {
      return turn % lap * (a.chunks * each % lap);
    };
    Weights weight_ring(base + L::kWeightBarriersAt, position(steps, 2 * L::kWeightSlots));
    Patches patch_ring(base + L::kPatchBarriersAt, position(patches_each, 2 * L::kPatchSlots));
    uint32_t used_weights = 0, used_patch = 0;  // the empty barriers of the step in flight

    const auto take = [&](const Step& step, bool follows_another) {
      if (step.opens) barrier_wait(patch_ring.full(), patch_ring.parity);
      const Weights at = weight_ring.next_full();
      wgmma_begin();
      start_products(sums, weights(at), patch(patch_ring), step.offset);
      wgmma_commit();
      wgmma_wait<1>();
      barrier_arrive_warp(used_weights, follows_another);
      if (step.opens) barrier_arrive_warp(used_patch, follows_another);
      used_weights = at.empty();
      if (step.closes) used_patch = patch_ring.next().empty();
    };

    for (auto& block : sums) pin(block);
    // Also needed for correctness: a wait for a parity cannot tell this lap from a later one.
    if (turn > 0) named_sync(kTurnBarrier + turn % 2, 2 * kGroupThreads);
#pragma unroll 1
    for (int chunk = 0; chunk < a.chunks; ++chunk) {
      if constexpr (kNine) {
#pragma unroll
        for (int i = 0; i < 9; ++i)
          take({L::offset(i / 3, i % 3), i == 0, i == 8}, i > 0 || chunk > 0);
      } else {
#pragma unroll 1
        for (int i = 0; i < steps; ++i) take(a.steps[i], i > 0 || chunk > 0);
      }
      if (chunk == 0) midway();
    }
    if (has_turn(turn + 1)) named_arrive(kTurnBarrier + 1 - turn % 2, 2 * kGroupThreads);
    wgmma_wait<0>();
    for (auto& block : sums) pin(block);
    barrier_arrive_warp(used_weights);
    barrier_arrive_warp(used_patch);
  }

  template <bool kHalf>
  HT_DEVICE void compute_tile(const Tile& tile, int turn, int warp) const {
    constexpr int kPixels = S::kImages * kTileRows * (S::kColumns >> kHalf);
    const uint32_t buffer = base + L::kOutputsAt + turn % 2 * L::kOutputBytes;
    const uint32_t buffer_ready = output_barrier(turn % 2);
    Biases<T> biases[S::kImages][2];
#pragma unroll
    for (int i = 0; i < 2 * S::kImages; ++i)
      biases[i / 2][i % 2].load(a, tile.image + i / 2,
                                tile.filter + 16 * warp + lane_id() / 4 + i % 2 * 8);

    // Starting from the bias would make ptxas serialise every wgmma.
    float sums[S::kPixelsAreRows ? kPixels / 64 : 1]
              [(S::kPixelsAreRows ? S::kFilters : kPixels) / 2] = {};
    add_products(turn, sums, [&] {
      if (warp != 0 || !elect_one()) return;
      wait_stores_read();  // of this warpgroup's previous tile
      barrier_expect(buffer_ready, a.has_residual ? 2 * kPixels * S::kFilters : 0);
      for (int k = 0; a.has_residual && k < S::kFilters; k += L::kBoxFilters)
        load_box(buffer + 2 * kPixels * k, a.residual[kHalf], buffer_ready, tile.filter + k,
                 tile.row, tile.image, tile.column);
    });

    barrier_wait(buffer_ready, turn / 2 % 2);
    if constexpr (S::kPixelsAreRows)
      finish_pixels<T>(a, buffer, warp, tile, sums);
    else
      finish_filters(a, buffer, warp, biases, sums[0]);
    fence_async_shared();
    named_sync(kStoreBarrier + turn % 2, kGroupThreads);
    if (warp != 0 || !elect_one()) return;
    for (int k = 0; k < S::kFilters; k += L::kBoxFilters)
      store_box(a.y[kHalf], buffer + 2 * kPixels * k, tile.filter + k, tile.row, tile.image,
                tile.column);
    commit_stores();
  }

  HT_DEVICE void compute(int warp) const {
    for (int turn = warp / 4; has_turn(turn); turn += 2) {
      const Tile tile = tile_at(turn);
      tile.is_half ? compute_tile<true>(tile, turn, warp % 4)
                   : compute_tile<false>(tile, turn, warp % 4);
    }
    wait_stores_read();
    watchdog.leave();
  }
};

template <class T, class S, class Taps, bool kFiltersContiguous>
__global__ void __launch_bounds__(kCorrelationThreads, 1)
    conv_sm90(const __grid_constant__ CorrelationArgs a) {
  const Correlator<T, S, Taps, kFiltersContiguous> block{a};
  init_barriers([&] { block.init(); });
  const int warp = warp_id();
  if (warp < kComputingWarps)
    block.compute(warp);
  else if (elect_one())
    warp == kComputingWarps ? block.load_weights() : block.load_patches();
}

}  // namespace ht::cuda::sm90

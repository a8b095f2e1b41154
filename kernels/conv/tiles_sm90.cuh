// The tiles of Hopper's correlation kernel: their shapes, their place in shared memory, and which
// block takes which.
#pragma once

#include "kernels/conv/conv_sm90.hpp"
#include "kernels/cuda/access.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace ht::cuda::sm90 {

constexpr int kTileRows = 8;

// `Chunk` input channels make a step, so it is part of the order of the sums.
template <int Images, int Columns, int Filters = 64, int Chunk = 64>
struct TileShape {
  static constexpr int kImages = Images, kColumns = Columns, kFilters = Filters, kChunk = Chunk;
  static constexpr bool kPixelsAreRows = Filters != 64;  // of the product
};
struct Tile1x8x32 : TileShape<1, 32> {};
struct Tile2x8x16 : TileShape<2, 16> {};
struct Tile3x8x8 : TileShape<3, 8> {};
struct Tile96Filters : TileShape<1, 16, 96, 32> {};

// The main loop either knows its taps, or reads them from CorrelationArgs::steps.
struct NineTaps {
  static constexpr int kHalo = 2;
};
struct ListedTaps {
  static constexpr int kHalo = 1;
};

// Offsets in shared memory: patches, two tiles of y, weights in the space that is left, barriers.
template <class S, class Taps>
struct TileLayout : S {
  static constexpr int kHalo = Taps::kHalo;
  static constexpr int kPixelBytes = 2 * S::kChunk, kWeightBytes = S::kFilters * kPixelBytes;
  static constexpr int kColumnBytes = (kTileRows + kHalo) * kPixelBytes;  // of one image
  static constexpr int kPatchBytes =
      round_up((S::kColumns + kHalo) * S::kImages * kColumnBytes, 1024);
  static constexpr int kPatchSlots = (kHalo == 1 ? 3 : 2) * 64 / S::kChunk;
  static constexpr int kBoxFilters = S::kPixelsAreRows ? 32 : 64;  // of y and the residual
  static constexpr int kOutputBytes = 2 * S::kImages * kTileRows * S::kColumns * S::kFilters;
  static constexpr int kOutputsAt = kPatchSlots * kPatchBytes;
  static constexpr int kWeightsAt = kOutputsAt + 2 * kOutputBytes;
  static constexpr int kWeightSlots = (kSharedLimit - 512 - kWeightsAt) / kWeightBytes;
  static constexpr int kWeightBarriersAt = kWeightsAt + kWeightSlots * kWeightBytes;
  static constexpr int kPatchBarriersAt = kWeightBarriersAt + 16 * kWeightSlots;
  static constexpr int kOutputBarriersAt = kPatchBarriersAt + 16 * kPatchSlots;
  static constexpr int kWatchdogAt = kOutputBarriersAt + 16;
  static constexpr int kSharedBytes = kWatchdogAt + Watchdog::kBytes;
  static_assert(kSharedBytes <= kSharedLimit && (S::kImages == 1 || !S::kPixelsAreRows));

  // From a patch's start to the pixel that a tap reads first.
  HT_BOTH static constexpr int offset(int row, int column) {
    return column * S::kImages * kColumnBytes + row * kPixelBytes;
  }
};

// One tap. With a stride of 2, a chunk has a patch for each parity of the taps' row and column.
struct Step {
  int offset;
  bool opens, closes;  // it is the first, or the last, to read its patch
  uint8_t r, s;        // in the weights' map
};

// Items below `whole_items` are whole tiles. If the last wave would leave half of the blocks idle,
// each of its tiles becomes two items of half the columns.
struct Items {
  int filter_tiles, across, down, whole_items, count;
};

struct CorrelationArgs {
  TensorMap w, x[2], y[2], residual[2];  // for whole tiles, and for halves
  Strided<1> bias;
  Strided<2> sample_bias;
  Items items;
  Step steps[16];
  int step_count, stride, pad_top, pad_left;
  int depth, pad_front, first_frame_tap, frame_tap_step;
  int chunks;  // over all frame taps
  int images, channels, filters;
  bool has_residual;
};

struct Tile {
  int filter, column, row, image;
  bool is_half;
};

template <class S>
HT_DEVICE Tile tile_of(const Items& items, int item) {
  const int extra = max(item - items.whole_items, 0);
  uint32_t rest = item - extra + extra / 2;
  return {take_digit(rest, items.filter_tiles) * S::kFilters,
          take_digit(rest, items.across) * S::kColumns + extra % 2 * S::kColumns / 2,
          take_digit(rest, items.down) * kTileRows, static_cast<int>(rest) * S::kImages,
          item >= items.whole_items};
}

}  // namespace ht::cuda::sm90

// How the direct engines cut their input into zero-padded fp32 patches: the pixels under a block of
// outputs, for a chunk of channels.
#pragma once

#include "kernels/conv/correlation.hpp"
#include "kernels/simd/line_pattern.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {

class Patches {
 public:
  static constexpr int64_t kBlockPixels = 224, kBlockWidth = 64;

  explicit Patches(const Correlation& op, int64_t most_pixels = kBlockPixels,
                   int64_t most_width = kBlockWidth) {
    constexpr int64_t kChunkDepth = 576;  // taps times channels
    const int64_t pixels =
        std::clamp<int64_t>(4 * most_pixels / (op.stride_h * op.stride_w), 1, most_pixels);
    const int64_t taps = std::max<int64_t>(op.taps_h() * op.taps_w(), 1);
    blocks = PixelBlocks::of(op.y.shape[1], op.y.shape[2], pixels, most_width);
    const int64_t limit = std::clamp<int64_t>(kChunkDepth / taps, kMaxLanes, 256);
    chunks = Blocks::balanced(op.inputs(), limit, op.inputs() > limit ? kMaxLanes : 1);
    height = (blocks.rows.size - 1) * op.stride_h + op.taps_h();
    width = (blocks.cols.size - 1) * op.stride_w + op.taps_w();
    // One vector more, since the weight gradient reads past a row's end.
    floats = height * width * chunks.size + kMaxLanes;
  }

  // Fills [rows][width][channels.count].
  void pack(const Correlation& op, int64_t sample, Range rows, Range cols, Range channels,
            float* patch, const TileKernels& tiles) const {
    const int64_t top = rows.first * op.stride_h - op.pad_top;
    const int64_t left = cols.first * op.stride_w - op.pad_left;
    const int64_t bottom = top + (rows.count - 1) * op.stride_h + op.taps_h();
    const int64_t before = std::clamp<int64_t>(-left, 0, width);
    const int64_t inside = std::clamp<int64_t>(op.x.shape[2] - left, before, width) - before;
    const int64_t line = width * channels.count;
    for (int64_t h = top; h < bottom; ++h, patch += line) {
      if (h < 0 || h >= op.x.shape[1] || inside == 0) {
        std::fill_n(patch, line, 0.F);
        continue;
      }
      std::fill_n(patch, before * channels.count, 0.F);
      tiles.copy(Matrix::of(op.x, sample, h, left + before, channels.first),
                 Matrix::of_floats(patch + before * channels.count, channels.count), inside,
                 channels.count);
      std::fill(patch + (before + inside) * channels.count, patch + line, 0.F);
    }
    std::fill_n(patch, kMaxLanes, 0.F);
  }

  LinePattern pattern(const Correlation& op) const {
    return {op.x, {1, height, width, chunks.size}};
  }
  // Of the patch under a block, counted through the batch.
  Lines lines(const Correlation& op, const LinePattern& pattern, int64_t block,
              int64_t channel) const {
    Digits digits(block);
    const Range cols = digits.take(blocks.cols), rows = digits.take(blocks.rows);
    return pattern.at(digits.rest(), rows.first * op.stride_h - op.pad_top,
                      cols.first * op.stride_w - op.pad_left, channel);
  }

  PixelBlocks blocks;
  Blocks chunks;
  int64_t height, width;
  int64_t floats;
};

// With so few that the direct engine would leave most lanes idle.
bool has_few_outputs(const Correlation& op);
Plan plan_few_outputs(const Correlation& op, Cpu cpu);

}  // namespace ht

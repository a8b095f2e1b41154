// Depthwise convolution. Vectors run across channels, where the direct engine would use one lane
// in each. A task is a block of pixels and a chunk of channels, taken a row at a time.
#include "kernels/conv/depthwise_simd.hpp"
#include "kernels/conv/engine_parts.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

constexpr int64_t kBlockPixels = 512;
constexpr int64_t kBlockWidth = 32;
constexpr int64_t kChunkChannels = 512;  // long enough for the processor to read ahead

struct Cut {
  PixelBlocks blocks;
  Blocks chunks;
  int64_t taps;

  explicit Cut(const Correlation& op)
      : blocks(PixelBlocks::of(op.y.shape[1], op.y.shape[2], kBlockPixels, kBlockWidth)),
        chunks(Blocks::balanced(op.groups(), kChunkChannels, kMaxLanes)),
        taps(op.taps_h() * op.taps_w()) {}

  DepthwiseRow row(const Correlation& op, int64_t sample, int64_t p, Range cols,
                   Range chunk) const {
    return {Image::of(op.x, sample, chunk.first),
            p * op.stride_h - op.pad_top,
            cols.first * op.stride_w - op.pad_left,
            op.stride_w,
            op.taps_h(),
            op.taps_w(),
            cols.count,
            chunk.count,
            chunks.size,
            op.y.strides[1]};
  }
};

// Row r of the window, as taps by channels.
Matrix window_row(const View& w, int64_t r, Range chunk) {
  return {w.at(chunk.first, 0, r), w.dtype, w.strides[3], w.strides[0]};
}

}  // namespace

Plan plan_depthwise(const Correlation& op, Cpu cpu) {
  const Cut cut(op);
  const int64_t stride = cut.chunks.size;
  WorkspaceLayout layout;
  const auto weights = layout.reserve(cut.taps * stride, cut.chunks.count());
  const auto biases_slot = reserve_each(layout, stride, cpu);

  const auto run = [=](std::byte* workspace) {
    const auto& tiles = simd_table<TileKernels>(cpu);
    for (int64_t index = 0; index < cut.chunks.count(); ++index)
      for (int64_t r = 0; r < op.taps_h(); ++r)
        tiles.pack(window_row(op.w, r, cut.chunks[index]),
                   weights.in(workspace, index) + r * op.taps_w() * stride, stride, op.taps_w(),
                   cut.chunks[index].count);

    const int64_t tasks = op.y.shape[0] * cut.blocks.count() * cut.chunks.count();
    cpu.parallel_for(tasks, [&](int64_t task, int thread) {
      Digits digits(task);
      const Range chunk = digits.take(cut.chunks);
      const Range cols = digits.take(cut.blocks.cols);
      const Range rows = digits.take(cut.blocks.rows);
      const int64_t sample = digits.rest();
      const float* biases = pack_biases(op, sample, chunk, biases_slot.in(workspace, thread), cpu);
      for (int64_t p = rows.first; p < rows.end(); ++p)
        simd_table<DepthwiseKernels>(cpu).correlate(
            cut.row(op, sample, p, cols, chunk), weights.in(workspace, chunk.first / stride),
            biases, Matrix::of(op.residual, sample, p, cols.first, chunk.first),
            Matrix::of(op.y, sample, p, cols.first, chunk.first));
    });
  };
  return {layout.bytes(), run};
}

Plan plan_depthwise_weight_gradient(const Correlation& op, Cpu cpu) {
  const Cut cut(op);
  const int64_t stride = cut.chunks.size;
  WorkspaceLayout layout;
  const Slabs slabs(op, op.y.shape[0] * cut.blocks.count(),
                    cut.blocks.rows.size * cut.blocks.cols.size, cut.chunks.count(), layout);
  const auto block_slot = reserve_each(layout, cut.taps * stride, cpu);
  const auto sums_slot = reserve_each(layout, cut.taps * stride, cpu);

  const auto run = [=](std::byte* workspace) {
    const auto& tiles = simd_table<TileKernels>(cpu);
    cpu.parallel_for(slabs.count() * cut.chunks.count(), [&](int64_t task, int thread) {
      Digits digits(task);
      const Range chunk = digits.take(cut.chunks);
      const int64_t slab = digits.rest();
      float* block_sums = block_slot.in(workspace, thread);
      float* sums = sums_slot.in(workspace, thread);
      const Matrix totals = Matrix::of_floats(sums, stride);
      std::fill_n(sums, cut.taps * stride, 0.F);

      for (int64_t block = slabs.pieces(slab).first; block < slabs.pieces(slab).end(); ++block) {
        Digits place(block);
        const Range cols = place.take(cut.blocks.cols);
        const Range rows = place.take(cut.blocks.rows);
        const int64_t sample = place.rest();
        std::fill_n(block_sums, cut.taps * stride, 0.F);
        for (int64_t p = rows.first; p < rows.end(); ++p)
          simd_table<DepthwiseKernels>(cpu).add_weight_gradient(
              cut.row(op, sample, p, cols, chunk),
              Matrix::of(op.y, sample, p, cols.first, chunk.first), block_sums);
        tiles.finish(block_sums, stride, nullptr, totals, totals, cut.taps, stride);
      }
      for (int64_t r = 0; r < op.taps_h(); ++r)
        tiles.copy(totals.from(r * op.taps_w(), 0),
                   window_row(slabs.partial(workspace, slab), r, chunk), op.taps_w(), chunk.count);
    });
    slabs.add_up(workspace, cpu);
  };
  return {layout.bytes(), run};
}

}  // namespace ht

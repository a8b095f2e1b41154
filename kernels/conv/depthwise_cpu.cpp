// Depthwise convolution. Vectors run across channels, where the direct engine would use one lane
// in each.
//
// Task     A block of pixels and a chunk of channels, taken a row at a time.
// Memory   Each row of inputs is copied once into a ring. Read in place, the pixels of a wide layer
//          lie whole pages apart, and a window's would evict each other from one set of the cache.
#include "kernels/conv/depthwise_simd.hpp"
#include "kernels/conv/engine_parts.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

constexpr int64_t kBlockPixels = 1024;
constexpr int64_t kBlockWidth = 32;  // in inputs
constexpr int64_t kPitch = kDepthwisePitch;

struct Cut {
  PixelBlocks blocks;
  Blocks chunks;
  int64_t taps;
  int64_t ring_width;

  explicit Cut(const Correlation& op)
      : blocks(PixelBlocks::of(op.y.shape[1], op.y.shape[2], kBlockPixels,
                               divide_up(kBlockWidth, op.stride_w))),
        chunks(Blocks::balanced(op.groups(), kDepthwiseChannels, kMaxLanes)),
        taps(op.taps_h() * op.taps_w()),
        ring_width((round_up(blocks.cols.size, kDepthwiseStrip) - 1) * op.stride_w + op.taps_w()) {}

  int64_t ring_floats(const Correlation& op) const { return op.taps_h() * ring_width * kPitch; }
  int64_t row_floats() const { return round_up(blocks.cols.size, kDepthwiseStrip) * kPitch; }
};

// Takes a ring down blocks of pixels.
class Sweep {
 public:
  Sweep(const Correlation& op, const Cut& cut, const View& dy, Cpu cpu)
      : op_(op),
        cut_(cut),
        tiles_(simd_table<TileKernels>(cpu)),
        x_lines_(op.x, {1, op.stride_h, cut.ring_width, cut.chunks.size}),
        dy_lines_(dy, {1, 1, cut.blocks.cols.size, cut.chunks.size}) {}

  // Calls visit(row, of), where of(view) is the same row of a view shaped like y. Blocks are
  // counted through the batch.
  template <class Visit>
  void operator()(int64_t block, Range chunk, float* ring, const Visit& visit) const {
    Digits digits(block);
    const Range cols = digits.take(cut_.blocks.cols), rows = digits.take(cut_.blocks.rows);
    const int64_t sample = digits.rest(), left = cols.first * op_.stride_w - op_.pad_left;
    const int64_t row_floats = cut_.ring_width * kPitch, taps_h = op_.taps_h();
    // A phase of an input gradient may have no taps.
    const auto place_of = [&](int64_t h) { return h % std::max<int64_t>(taps_h, 1); };
    int64_t filled = 0;  // as all rows here, counted from the top of the padding
    for (int64_t p = rows.first; p < rows.end(); ++p) {
      const int64_t top = p * op_.stride_h;
      for (filled = std::max(filled, top); filled < top + taps_h; ++filled)
        fill(sample, filled - op_.pad_top, left, chunk, ring + place_of(filled) * row_floats);
      DepthwiseRow row{ring,   row_floats,   place_of(top), op_.stride_w,
                       taps_h, op_.taps_w(), cols.count,    chunk.count};
      if (p + 1 < rows.end()) {
        row.next_x = x_lines_.at(sample, filled - op_.pad_top, left, chunk.first);
        row.next_dy = dy_lines_.at(sample, p + 1, cols.first, chunk.first);
      }
      visit(row,
            [&](const View& view) { return Matrix::of(view, sample, p, cols.first, chunk.first); });
    }
  }

 private:
  void fill(int64_t sample, int64_t h, int64_t left, Range chunk, float* to) const {
    const int64_t width = cut_.ring_width;
    const int64_t first = std::clamp<int64_t>(-left, 0, width);
    const bool has_row = h >= 0 && h < op_.x.shape[1];
    const int64_t end = has_row ? std::clamp(op_.x.shape[2] - left, first, width) : first;
    for (const Range padding : {Range{0, first}, Range{end, width - end}})
      for (int64_t w = padding.first; w < padding.end(); ++w)
        std::fill_n(to + w * kPitch, cut_.chunks.size, 0.F);
    if (end > first)
      tiles_.pack(Matrix::of(op_.x, sample, h, left + first, chunk.first), to + first * kPitch,
                  kPitch, end - first, chunk.count);
  }

  const Correlation& op_;
  const Cut& cut_;
  const TileKernels& tiles_;
  LinePattern x_lines_, dy_lines_;
};

// Row r of the window, as taps by channels.
Matrix window_row(const View& w, int64_t r, Range chunk) {
  return {w.at(chunk.first, 0, r), w.dtype, w.strides[3], w.strides[0]};
}

}  // namespace

Plan plan_depthwise(const Correlation& op, Cpu cpu) {
  const Cut cut(op);
  WorkspaceLayout layout;
  const auto ring_slot = reserve_each(layout, cut.ring_floats(op), cpu);
  const auto y_slot = reserve_each(layout, cut.row_floats(), cpu);
  const auto weights_slot = reserve_each(layout, cut.taps * kPitch, cpu);
  const auto biases_slot = reserve_each(layout, cut.chunks.size, cpu);

  const auto run = [=](std::byte* workspace) {
    const Sweep sweep(op, cut, {}, cpu);
    const auto& tiles = simd_table<TileKernels>(cpu);
    const auto finish = outgrows_the_cache(op.y) ? tiles.finish_past_the_cache : tiles.finish;
    const int64_t tasks = op.y.shape[0] * cut.blocks.count() * cut.chunks.count();
    cpu.parallel_for(tasks, [&](int64_t task, int thread) {
      Digits digits(task);
      const Range chunk = digits.take(cut.chunks);
      const int64_t block = digits.rest();
      const Scratch scratch{workspace, thread};
      for (int64_t r = 0; r < op.taps_h(); ++r)
        tiles.pack(window_row(op.w, r, chunk), scratch[weights_slot] + r * op.taps_w() * kPitch,
                   kPitch, op.taps_w(), chunk.count);
      const float* biases =
          pack_biases(op, block / cut.blocks.count(), chunk, scratch[biases_slot], cpu);
      sweep(block, chunk, scratch[ring_slot], [&](const DepthwiseRow& row, const auto& row_of) {
        simd_table<DepthwiseKernels>(cpu).correlate(row, scratch[weights_slot], scratch[y_slot]);
        finish(scratch[y_slot], kPitch, biases, row_of(op.residual), row_of(op.y), row.pixels,
               chunk.count);
      });
    });
  };
  return {layout.bytes(), run};
}

Plan plan_depthwise_weight_gradient(const Correlation& op, Cpu cpu) {
  const Cut cut(op);
  WorkspaceLayout layout;
  const Slabs slabs(op, op.y.shape[0] * cut.blocks.count(),
                    cut.blocks.rows.size * cut.blocks.cols.size, cut.chunks.count(), layout);
  const auto ring_slot = reserve_each(layout, cut.ring_floats(op), cpu);
  const auto dy_slot = reserve_each(layout, cut.row_floats(), cpu);
  const auto block_slot = reserve_each(layout, cut.taps * kPitch, cpu);
  const auto sums_slot = reserve_each(layout, cut.taps * kPitch, cpu);

  const auto run = [=](std::byte* workspace) {
    const auto& tiles = simd_table<TileKernels>(cpu);
    const Sweep sweep(op, cut, op.y, cpu);
    cpu.parallel_for(slabs.count() * cut.chunks.count(), [&](int64_t task, int thread) {
      Digits digits(task);
      const Range chunk = digits.take(cut.chunks);
      const int64_t slab = digits.rest();
      const Scratch scratch{workspace, thread};
      float* block_sums = scratch[block_slot];
      const Matrix totals = Matrix::of_floats(scratch[sums_slot], kPitch);
      std::fill_n(scratch[sums_slot], cut.taps * kPitch, 0.F);

      for (int64_t block = slabs.pieces(slab).first; block < slabs.pieces(slab).end(); ++block) {
        std::fill_n(block_sums, cut.taps * kPitch, 0.F);
        sweep(block, chunk, scratch[ring_slot], [&](const DepthwiseRow& row, const auto& row_of) {
          tiles.pack(row_of(op.y), scratch[dy_slot], kPitch, row.pixels, chunk.count);
          simd_table<DepthwiseKernels>(cpu).add_weight_gradient(row, scratch[dy_slot], block_sums);
        });
        tiles.finish(block_sums, kPitch, nullptr, totals, totals, cut.taps, chunk.count);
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

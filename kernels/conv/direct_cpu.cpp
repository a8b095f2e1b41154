// Direct convolution as implicit GEMM, for any kernel, stride and grouping.
//
// Task     A block of output pixels. For each chunk of input channels, the pixels under it are
//          copied into a zero-padded fp32 patch, which the micro-kernel reads in place: one row of
//          the window, all its taps and channels, is a contiguous segment.
// Order    Chunks in order, and within one the window's rows, taps and channels. Chunks depend on
//          the layer alone, so an output's bits do not depend on its position.
#include "kernels/conv/engine_parts.hpp"
#include "kernels/conv/patches.hpp"
#include "kernels/conv/weight_blocks.hpp"
#include "kernels/simd/product.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

// With few blocks of pixels, packing the weights again for each, in the cache, costs less than
// one packed copy's way to memory and back.
constexpr int64_t kMostBlocksThatPackLate = 4;

Range in_group(Range channels, int64_t group, int64_t group_size) {
  return {group * group_size + channels.first, channels.count};
}

// Its products are over before a table of lines could fetch their outputs. So a block is part of
// one row, whose outputs can be fetched as an array, at twice the pace.
bool is_shallow(const Correlation& op) {
  return op.taps_h() * op.taps_w() * op.inputs() <= 48 &&
         op.y.shape[2] > Patches::kBlockPixels / 2 && op.y.dtype == DType::f32 &&
         op.y.strides[3] == 1 && op.y.strides[2] == op.outputs();
}

class Direct {
 public:
  Direct(const Correlation& op, Cpu cpu)
      : op_(op),
        cpu_(cpu),
        products_(simd_table<ProductKernels>(cpu)),
        tiles_(simd_table<TileKernels>(cpu)),
        patches_(op, Patches::kBlockPixels,
                 is_shallow(op) ? Patches::kBlockPixels : Patches::kBlockWidth),
        paired_(multiplies_pairs(cpu, op.x.dtype) && op.w.dtype == op.x.dtype &&
                op.inputs() % 2 == 0),
        panels_{op.outputs(), std::min(products_.panel, round_up(op.outputs(), products_.lanes))},
        packs_late_(op.y.shape[0] * patches_.blocks.count() <= kMostBlocksThatPackLate),
        output_blocks_(Blocks::balanced(op.outputs(), packs_late_ ? 128 : 256, panels_.size)) {
    const int64_t pixels = patches_.blocks.rows.size * patches_.blocks.cols.size;
    const int64_t channel_floats = op.taps_h() * op.taps_w() * panels_.size;
    weights_ = packs_late_
                   ? reserve_each(layout_, patches_.chunks.size * channel_floats, cpu)
                   : layout_.reserve(op.inputs() * channel_floats, op.groups() * panels_.count());
    weight_blocks_ = {op.w, panels_.size, patches_.chunks.size, cpu, layout_};
    patch_ = reserve_each(layout_, patches_.floats, cpu);
    sums_ = reserve_each(layout_, pixels * output_blocks_.size, cpu);
    biases_ = reserve_each(layout_, output_blocks_.size, cpu);
  }

  size_t workspace_bytes() const { return layout_.bytes(); }

  void operator()(std::byte* workspace) const {
    if (!packs_late_)
      cpu_.parallel_for(
          op_.groups() * panels_.count() * patches_.chunks.count(), [&](int64_t task, int thread) {
            Digits digits(task);
            const Range chunk = digits.take(patches_.chunks), panel = digits.take(panels_);
            pack_weights(workspace, {digits.rest(), panel, chunk}, thread);
          });
    const Patterns lines{
        patches_.pattern(op_),
        {op_.y, {1, patches_.blocks.rows.size, patches_.blocks.cols.size, output_blocks_.size}},
        packs_late_ ? LinePattern(op_.w, {1, panels_.size, op_.taps_h(), op_.taps_w(),
                                          patches_.chunks.size})
                    : LinePattern()};
    cpu_.parallel_for(
        op_.y.shape[0] * patches_.blocks.count() * op_.groups() * output_blocks_.count(),
        [&](int64_t task, int thread) { compute_block(workspace, task, thread, lines); });
  }

 private:
  struct Patterns {
    LinePattern x, y, w;
  };

  // [tap][channel][panel's columns]
  float* packed_weights(std::byte* workspace, WeightBlocks::Place place, int thread) const {
    if (packs_late_) return weights_.in(workspace, thread);
    return weights_.in(workspace,
                       place.group * panels_.count() + place.outputs.first / panels_.size) +
           op_.taps_h() * op_.taps_w() * place.inputs.first * panels_.size;
  }

  void pack_weights(std::byte* workspace, WeightBlocks::Place place, int thread) const {
    float* packed = packed_weights(workspace, place, thread);
    weight_blocks_.pack(op_.w, place, {packed, place.inputs.count * panels_.size, panels_.size},
                        workspace, thread);
    if (paired_)
      products_.pair_rows(packed, panels_.size, op_.taps_h() * op_.taps_w() * place.inputs.count);
  }

  void compute_block(std::byte* workspace, int64_t task, int thread, const Patterns& lines) const {
    Digits digits(task);
    const Range cols = digits.take(patches_.blocks.cols);
    const Range rows = digits.take(patches_.blocks.rows);
    const int64_t sample = digits.take(op_.y.shape[0]);
    const Range outputs = digits.take(output_blocks_);
    const int64_t group = digits.rest();
    float* patch = patch_.in(workspace, thread);
    float* sums = sums_.in(workspace, thread);
    const int64_t stride = output_blocks_.size, panels = divide_up(outputs.count, panels_.size);
    const int64_t block = task % (op_.y.shape[0] * patches_.blocks.count());
    const Range channels = in_group(outputs, group, op_.outputs());

    for (int64_t index = 0; index < patches_.chunks.count(); ++index) {
      const Range chunk = patches_.chunks[index];
      patches_.pack(op_, sample, rows, cols, in_group(chunk, group, op_.inputs()), patch, tiles_);
      if (paired_)
        products_.pair_columns(patch, 0, 1, patches_.height * patches_.width * chunk.count);
      const int64_t pixel = paired_ ? chunk.count / 2 : chunk.count;  // in floats
      const int64_t line = patches_.width * pixel;
      const int64_t depth = op_.taps_w() * pixel;
      int64_t windows[Patches::kBlockPixels];
      for (int64_t p = 0; p < rows.count; ++p)
        for (int64_t q = 0; q < cols.count; ++q)
          windows[p * cols.count + q] = p * op_.stride_h * line + q * op_.stride_w * pixel;
      const bool is_last = chunk.end() == op_.inputs();
      const Lines next_x = patches_.lines(op_, lines.x, is_last ? block + cpu_.threads : block,
                                          group * op_.inputs() + (is_last ? 0 : chunk.end()));
      const Lines next_y = lines.y.at(sample, rows.first, cols.first, channels.first)
                               .part(index, patches_.chunks.count());
      for (int64_t first = 0; first < outputs.count; first += panels_.size) {
        const WeightBlocks::Place place{group, panels_[(outputs.first + first) / panels_.size],
                                        chunk};
        if (packs_late_) pack_weights(workspace, place, thread);
        const float* weights = packed_weights(workspace, place, thread);
        const Lines next_w = place.outputs.end() < outputs.end()
                                 ? lines.w.at(group, place.outputs.end(), 0, 0, chunk.first)
                                 : lines.w.at(group, outputs.first, 0, 0, chunk.end());
        const int64_t share = is_shallow(op_) ? cols.count * op_.outputs() / panels_.count() : 0;
        products_.multiply(
            {.a = patch,
             .a_rows = windows,
             .b = weights,
             .b_step = panels_.size,
             .c = sums + first,
             .c_stride = stride,
             .rows = rows.count * cols.count,
             .cols = place.outputs.count,
             .depth = depth,
             .accumulate = index > 0,
             .paired = paired_,
             .segments = op_.taps_h(),
             .a_segment = line,
             .b_segment = depth * panels_.size,
             .next = reinterpret_cast<const float*>(op_.y.at(sample, rows.first, cols.first)) +
                     share * (place.outputs.first / panels_.size),
             .next_floats = share,
             .later = packs_late_ ? next_w : next_x.part(first / panels_.size, panels),
             .after_that = share > 0 ? Lines{} : next_y.part(first / panels_.size, panels)});
      }
    }

    const float* biases = pack_biases(op_, sample, channels, biases_.in(workspace, thread), cpu_);
    for (int64_t p = rows.first; p < rows.end(); ++p, sums += cols.count * stride)
      tiles_.finish(
          sums, stride, biases, Matrix::of(op_.residual, sample, p, cols.first, channels.first),
          Matrix::of(op_.y, sample, p, cols.first, channels.first), cols.count, channels.count);
  }

  Correlation op_;
  Cpu cpu_;
  const ProductKernels& products_;
  const TileKernels& tiles_;
  Patches patches_;
  bool paired_;
  Blocks panels_;
  bool packs_late_;
  Blocks output_blocks_;
  WorkspaceLayout layout_;
  WeightBlocks weight_blocks_;
  Slot<float> weights_, patch_, sums_, biases_;
};

// For one row r of the window,
//   dw[k, (s,c)] = sum over pixels of dy[pixel, k] * patch[pixel, (s,c)].
class DirectWeightGradient {
 public:
  DirectWeightGradient(const Correlation& op, Cpu cpu)
      : op_(op),
        cpu_(cpu),
        patches_(op),
        output_blocks_(Blocks::balanced(op.outputs(), 96, op.outputs() > 192 ? 48 : 1)),
        slabs_(op, op.y.shape[0] * patches_.blocks.count(), block_pixels(), tasks_a_slab(),
               layout_),
        dy_stride_(round_up(output_blocks_.size, kMaxLanes)),
        sums_stride_(round_up(op.taps_w() * patches_.chunks.size, kMaxLanes)) {
    patch_ = reserve_each(layout_, patches_.floats, cpu);
    weight_blocks_ = {op.w, output_blocks_.size, patches_.chunks.size, cpu, layout_};
    dy_ = reserve_each(layout_, block_pixels() * dy_stride_, cpu);
    sums_ = reserve_each(layout_, op.taps_h() * output_blocks_.size * sums_stride_, cpu);
  }

  size_t workspace_bytes() const { return layout_.bytes(); }

  void operator()(std::byte* workspace) const {
    const LinePattern x_lines = patches_.pattern(op_);
    const LinePattern dy_lines(
        op_.y, {1, patches_.blocks.rows.size, patches_.blocks.cols.size, output_blocks_.size});
    cpu_.parallel_for(slabs_.count() * tasks_a_slab(), [&](int64_t task, int thread) {
      compute_partial(workspace, task, thread, x_lines, dy_lines);
    });
    slabs_.add_up(workspace, cpu_);
  }

 private:
  int64_t block_pixels() const { return patches_.blocks.rows.size * patches_.blocks.cols.size; }
  int64_t tasks_a_slab() const {
    return op_.groups() * output_blocks_.count() * patches_.chunks.count();
  }

  void compute_partial(std::byte* workspace, int64_t task, int thread, const LinePattern& x_lines,
                       const LinePattern& dy_lines) const {
    const auto& products = simd_table<ProductKernels>(cpu_);
    const auto& tiles = simd_table<TileKernels>(cpu_);
    Digits digits(task);
    const Range chunk = digits.take(patches_.chunks);
    const Range outputs = digits.take(output_blocks_);
    const int64_t group = digits.take(op_.groups());
    const int64_t slab = digits.rest();
    float* patch = patch_.in(workspace, thread);
    float* dy = dy_.in(workspace, thread);
    float* sums = sums_.in(workspace, thread);
    const int64_t line = patches_.width * chunk.count;
    const int64_t plane = outputs.count * sums_stride_;
    std::fill_n(sums, op_.taps_h() * plane, 0.F);

    const Range blocks = slabs_.pieces(slab);
    for (int64_t block = blocks.first; block < blocks.end(); ++block) {
      Digits place(block);
      const Range cols = place.take(patches_.blocks.cols);
      const Range rows = place.take(patches_.blocks.rows);
      const int64_t sample = place.rest();
      patches_.pack(op_, sample, rows, cols, in_group(chunk, group, op_.inputs()), patch, tiles);
      for (int64_t p = 0; p < rows.count; ++p)
        tiles.pack(Matrix::of(op_.y, sample, rows.first + p, cols.first,
                              in_group(outputs, group, op_.outputs()).first),
                   dy + p * cols.count * dy_stride_, dy_stride_, cols.count, outputs.count);
      Digits next(block + 1);
      const int64_t next_col = next.take(patches_.blocks.cols).first,
                    next_row = next.take(patches_.blocks.rows).first;
      const Lines next_x =
          patches_.lines(op_, x_lines, block + 1, group * op_.inputs() + chunk.first);
      const Lines next_dy =
          dy_lines.at(next.rest(), next_row, next_col, group * op_.outputs() + outputs.first);
      for (int64_t r = 0; r < op_.taps_h(); ++r)
        products.multiply({.a = dy,
                           .a_row_stride = 1,
                           .a_step = dy_stride_,
                           .b = patch + r * line,
                           .b_step = op_.stride_w * chunk.count,
                           .c = sums + r * plane,
                           .c_stride = sums_stride_,
                           .rows = outputs.count,
                           .cols = op_.taps_w() * chunk.count,
                           .depth = cols.count,
                           .accumulate = true,
                           .segments = rows.count,
                           .a_segment = cols.count * dy_stride_,
                           .b_segment = op_.stride_h * line,
                           .later = next_x.part(r, op_.taps_h()),
                           .after_that = next_dy.part(r, op_.taps_h())});
    }

    View block = View::dense(sums, DType::f32,
                             std::array{outputs.count, op_.taps_h(), op_.taps_w(), chunk.count});
    block.strides[0] = sums_stride_;
    block.strides[1] = plane;
    weight_blocks_.write(block, slabs_.partial(workspace, slab), {group, outputs, chunk}, workspace,
                         thread);
  }

  Correlation op_;
  Cpu cpu_;
  Patches patches_;
  Blocks output_blocks_;
  WorkspaceLayout layout_;
  Slabs slabs_;
  WeightBlocks weight_blocks_;
  int64_t dy_stride_, sums_stride_;
  Slot<float> patch_, dy_, sums_;
};

}  // namespace

Plan plan_direct(const Correlation& op, Cpu cpu) {
  if (has_few_outputs(op)) return plan_few_outputs(op, cpu.for_work(op.multiply_adds()));
  return Plan::of(Direct(op, cpu.for_work(op.multiply_adds())));
}

Plan plan_direct_weight_gradient(const Correlation& op, Cpu cpu) {
  return Plan::of(DirectWeightGradient(op, cpu.for_work(op.multiply_adds())));
}

}  // namespace ht

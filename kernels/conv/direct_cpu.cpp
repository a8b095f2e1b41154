// Direct convolution as implicit GEMM, for any kernel, stride and grouping.
//
// Task     A block of output pixels. For each chunk of input channels, the pixels under it are
//          copied into a zero-padded fp32 patch, which the micro-kernel reads in place: one row of
//          the window, all its taps and channels, is a contiguous segment.
// Order    Chunks in order, and within one the window's rows, taps and channels. Chunks depend on
//          the layer alone, so an output's bits do not depend on its position.
#include "kernels/conv/engine_parts.hpp"
#include "kernels/conv/weight_blocks.hpp"
#include "kernels/simd/product.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

constexpr int64_t kBlockPixels = 224;
constexpr int64_t kBlockWidth = 64;
constexpr int64_t kChunkDepth = 576;  // taps times channels

// With few blocks of pixels, packing the weights again for each, in the cache, costs less than
// one packed copy's way to memory and back.
constexpr int64_t kMostBlocksThatPackLate = 4;

// How the input is cut into patches.
class Patches {
 public:
  explicit Patches(const Correlation& op) {
    const int64_t pixels =
        std::clamp<int64_t>(4 * kBlockPixels / (op.stride_h * op.stride_w), 1, kBlockPixels);
    const int64_t taps = std::max<int64_t>(op.taps_h() * op.taps_w(), 1);
    blocks = PixelBlocks::of(op.y.shape[1], op.y.shape[2], pixels, kBlockWidth);
    const int64_t limit = std::clamp<int64_t>(kChunkDepth / taps, kMaxLanes, 256);
    chunks = Blocks::balanced(op.inputs(), limit, op.inputs() > limit ? kMaxLanes : 1);
    width = (blocks.cols.size - 1) * op.stride_w + op.taps_w();
    // One vector more, since the weight gradient reads past a row's end.
    floats = ((blocks.rows.size - 1) * op.stride_h + op.taps_h()) * width * chunks.size + kMaxLanes;
  }

  // Fills [rows][width][channels.count].
  void pack(const Correlation& op, int64_t sample, Range rows, Range cols, Range channels,
            float* patch, const TileKernels& tiles) const {
    const int64_t top = rows.first * op.stride_h - op.pad_top;
    const int64_t left = cols.first * op.stride_w - op.pad_left;
    const int64_t height = (rows.count - 1) * op.stride_h + op.taps_h();
    const int64_t before = std::clamp<int64_t>(-left, 0, width);
    const int64_t inside = std::clamp<int64_t>(op.x.shape[2] - left, before, width) - before;
    const int64_t line = width * channels.count;
    for (int64_t h = top; h < top + height; ++h, patch += line) {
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

  PixelBlocks blocks;
  Blocks chunks;
  int64_t width;
  int64_t floats;
};

Range in_group(Range channels, int64_t group, int64_t group_size) {
  return {group * group_size + channels.first, channels.count};
}

class Direct {
 public:
  Direct(const Correlation& op, Cpu cpu)
      : op_(op),
        cpu_(cpu),
        products_(simd_table<ProductKernels>(cpu)),
        tiles_(simd_table<TileKernels>(cpu)),
        patches_(op),
        panels_{op.outputs(), std::min(products_.panel, round_up(op.outputs(), products_.lanes))},
        packs_late_(op.y.shape[0] * patches_.blocks.count() <= kMostBlocksThatPackLate),
        output_blocks_(Blocks::balanced(op.outputs(), packs_late_ ? 128 : 256, panels_.size)) {
    const int64_t pixels = patches_.blocks.rows.size * patches_.blocks.cols.size;
    const int64_t channel_floats = op.taps_h() * op.taps_w() * panels_.size;
    weights_ = packs_late_
                   ? layout_.reserve(patches_.chunks.size * channel_floats, cpu.threads)
                   : layout_.reserve(op.inputs() * channel_floats, op.groups() * panels_.count());
    weight_blocks_ = {op.w, panels_.size, patches_.chunks.size, cpu, layout_};
    patch_ = layout_.reserve(patches_.floats, cpu.threads);
    sums_ = layout_.reserve(pixels * output_blocks_.size, cpu.threads);
    biases_ = layout_.reserve(output_blocks_.size, cpu.threads);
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
    cpu_.parallel_for(
        op_.y.shape[0] * patches_.blocks.count() * op_.groups() * output_blocks_.count(),
        [&](int64_t task, int thread) { compute_block(workspace, task, thread); });
  }

 private:
  // [tap][channel][panel's columns]
  float* packed_weights(std::byte* workspace, WeightBlocks::Place place, int thread) const {
    if (packs_late_) return weights_.in(workspace, thread);
    return weights_.in(workspace,
                       place.group * panels_.count() + place.outputs.first / panels_.size) +
           op_.taps_h() * op_.taps_w() * place.inputs.first * panels_.size;
  }

  void pack_weights(std::byte* workspace, WeightBlocks::Place place, int thread) const {
    weight_blocks_.pack(op_.w, place, packed_weights(workspace, place, thread), panels_.size,
                        workspace, thread);
  }

  void compute_block(std::byte* workspace, int64_t task, int thread) const {
    Digits digits(task);
    const Range cols = digits.take(patches_.blocks.cols);
    const Range rows = digits.take(patches_.blocks.rows);
    const int64_t sample = digits.take(op_.y.shape[0]);
    const Range outputs = digits.take(output_blocks_);
    const int64_t group = digits.rest();
    float* patch = patch_.in(workspace, thread);
    float* sums = sums_.in(workspace, thread);
    const int64_t stride = output_blocks_.size;

    for (int64_t index = 0; index < patches_.chunks.count(); ++index) {
      const Range chunk = patches_.chunks[index];
      patches_.pack(op_, sample, rows, cols, in_group(chunk, group, op_.inputs()), patch, tiles_);
      const int64_t line = patches_.width * chunk.count;
      const int64_t depth = op_.taps_w() * chunk.count;
      int64_t windows[kBlockPixels];
      for (int64_t p = 0; p < rows.count; ++p)
        for (int64_t q = 0; q < cols.count; ++q)
          windows[p * cols.count + q] = p * op_.stride_h * line + q * op_.stride_w * chunk.count;
      for (int64_t first = 0; first < outputs.count; first += panels_.size) {
        const WeightBlocks::Place place{group, panels_[(outputs.first + first) / panels_.size],
                                        chunk};
        if (packs_late_) pack_weights(workspace, place, thread);
        products_.multiply({.a = patch,
                            .a_rows = windows,
                            .b = packed_weights(workspace, place, thread),
                            .b_step = panels_.size,
                            .c = sums + first,
                            .c_stride = stride,
                            .rows = rows.count * cols.count,
                            .cols = place.outputs.count,
                            .depth = depth,
                            .accumulate = index > 0,
                            .segments = op_.taps_h(),
                            .a_segment = line,
                            .b_segment = depth * panels_.size});
      }
    }

    const Range channels = in_group(outputs, group, op_.outputs());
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
  Blocks panels_;
  bool packs_late_;
  Blocks output_blocks_;
  WorkspaceLayout layout_;
  WeightBlocks weight_blocks_;
  Slot<float> weights_, patch_, sums_, biases_;
};

// For one row r of the window, dw[k, (s,c)] = sum over pixels of dy[pixel, k] * patch[pixel,
// (s,c)].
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
    patch_ = layout_.reserve(patches_.floats, cpu.threads);
    weight_blocks_ = {op.w, output_blocks_.size, patches_.chunks.size, cpu, layout_};
    dy_ = layout_.reserve(block_pixels() * dy_stride_, cpu.threads);
    sums_ = layout_.reserve(op.taps_h() * output_blocks_.size * sums_stride_, cpu.threads);
  }

  size_t workspace_bytes() const { return layout_.bytes(); }

  void operator()(std::byte* workspace) const {
    cpu_.parallel_for(slabs_.count() * tasks_a_slab(),
                      [&](int64_t task, int thread) { compute_partial(workspace, task, thread); });
    slabs_.add_up(workspace, cpu_);
  }

 private:
  int64_t block_pixels() const { return patches_.blocks.rows.size * patches_.blocks.cols.size; }
  int64_t tasks_a_slab() const {
    return op_.groups() * output_blocks_.count() * patches_.chunks.count();
  }

  void compute_partial(std::byte* workspace, int64_t task, int thread) const {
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
                           .b_segment = op_.stride_h * line});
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
  return Plan::of(Direct(op, cpu.for_work(op.multiply_adds())));
}

Plan plan_direct_weight_gradient(const Correlation& op, Cpu cpu) {
  return Plan::of(DirectWeightGradient(op, cpu.for_work(op.multiply_adds())));
}

}  // namespace ht

// A convolution to a few channels, such as a picture's three.
//
// Maths    Each input pixel is multiplied by all taps at once, as parts[pixel, (tap, k)], which
//          fills the lanes. An output then adds up its taps' parts, from under its window.
// Order    Chunks of channels in order, and then the taps in order.
#include "kernels/conv/engine_parts.hpp"
#include "kernels/conv/patches.hpp"
#include "kernels/conv/weight_blocks.hpp"
#include "kernels/simd/product.hpp"

namespace ht {
namespace {

constexpr int64_t kMostOutputs = 4, kBlockPixels = 512, kBlockWidth = 32;

class FewOutputs {
 public:
  FewOutputs(const Correlation& op, Cpu cpu)
      : op_(op),
        cpu_(cpu),
        tiles_(simd_table<TileKernels>(cpu)),
        patches_(op, kBlockPixels, kBlockWidth),
        columns_(op.taps_h() * op.taps_w() * op.outputs()),
        stride_(round_up(columns_, kMaxLanes) + kMaxLanes) {
    weights_ = layout_.reserve(op.inputs() * stride_);
    weight_blocks_ = {op.w, op.outputs(), op.inputs(), cpu, layout_};
    patch_ = reserve_each(layout_, patches_.floats, cpu);
    parts_ = reserve_each(layout_, patches_.height * patches_.width * stride_, cpu);
    sums_ = reserve_each(layout_, patches_.blocks.cols.size * kMaxLanes, cpu);
    biases_ = reserve_each(layout_, kMaxLanes, cpu);
  }

  size_t workspace_bytes() const { return layout_.bytes(); }

  void operator()(std::byte* workspace) const {
    // The spare lanes are never stored, but a subnormal there would be slow.
    std::fill_n(workspace, layout_.bytes(), std::byte{0});
    // Each tap's vector ends in zeros, which the next one's overwrites.
    weight_blocks_.pack(op_.w, {0, {0, op_.outputs()}, {0, op_.inputs()}},
                        {weights_.in(workspace), op_.outputs(), stride_}, workspace, 0);
    const LinePattern lines = patches_.pattern(op_);
    cpu_.parallel_for(op_.y.shape[0] * patches_.blocks.count(), [&](int64_t block, int thread) {
      Digits digits(block);
      const Range cols = digits.take(patches_.blocks.cols),
                  rows = digits.take(patches_.blocks.rows);
      const Scratch scratch{workspace, thread};
      for (int64_t index = 0; index < patches_.chunks.count(); ++index) {
        const Range chunk = patches_.chunks[index];
        patches_.pack(op_, digits.rest(), rows, cols, chunk, scratch[patch_], tiles_);
        multiply(scratch, rows, chunk,
                 chunk.end() < op_.inputs() ? patches_.lines(op_, lines, block, chunk.end())
                                            : patches_.lines(op_, lines, block + cpu_.threads, 0));
      }
      add_taps(scratch, digits.rest(), rows, cols);
    });
  }

 private:
  void multiply(Scratch scratch, Range rows, Range chunk, Lines later) const {
    simd_table<ProductKernels>(cpu_).multiply(
        {.a = scratch[patch_],
         .a_row_stride = chunk.count,
         .b = weights_.in(scratch.workspace) + chunk.first * stride_,
         .b_step = stride_,
         .c = scratch[parts_],
         .c_stride = stride_,
         .rows = (rows.count + op_.taps_h() - 1) * patches_.width,
         .cols = columns_,
         .depth = chunk.count,
         .accumulate = chunk.first > 0,
         .later = later});
  }

  void add_taps(Scratch scratch, int64_t sample, Range rows, Range cols) const {
    const float* biases = pack_biases(op_, sample, {0, op_.outputs()}, scratch[biases_], cpu_);
    const Matrix sums = Matrix::of_floats(scratch[sums_], kMaxLanes);
    const int64_t lanes = simd_table<ProductKernels>(cpu_).lanes;
    for (int64_t p = 0; p < rows.count; ++p) {
      for (int64_t r = 0, tap = 0; r < op_.taps_h(); ++r)
        for (int64_t s = 0; s < op_.taps_w(); ++s, ++tap)
          tiles_.finish(
              scratch[parts_] + ((p + r) * patches_.width + s) * stride_ + tap * op_.outputs(),
              stride_, nullptr, tap > 0 ? sums : Matrix{}, sums, cols.count, lanes);
      tiles_.finish(scratch[sums_], kMaxLanes, biases,
                    Matrix::of(op_.residual, sample, rows.first + p, cols.first),
                    Matrix::of(op_.y, sample, rows.first + p, cols.first), cols.count,
                    op_.outputs());
    }
  }

  Correlation op_;
  Cpu cpu_;
  const TileKernels& tiles_;
  Patches patches_;
  int64_t columns_, stride_;  // of the weights and the parts
  WorkspaceLayout layout_;
  WeightBlocks weight_blocks_;
  Slot<float> weights_, patch_, parts_, sums_, biases_;
};

}  // namespace

bool has_few_outputs(const Correlation& op) {
  const int64_t taps = op.taps_h() * op.taps_w();
  return op.groups() == 1 && op.stride_h == 1 && op.stride_w == 1 && taps > 1 && taps <= 49 &&
         op.outputs() > 0 && op.outputs() <= kMostOutputs && op.inputs() >= kMaxLanes;
}

Plan plan_few_outputs(const Correlation& op, Cpu cpu) { return Plan::of(FewOutputs(op, cpu)); }

}  // namespace ht

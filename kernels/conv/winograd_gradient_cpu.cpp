// The weight gradient of a 3x3 convolution, by Winograd's F(4x4, 3x3).
//
// Maths    At each of 36 points, sums[k, c] = sum over tiles of dy[tile, k] * x[tile, c].
// Task     One block of these over a slab of tiles, which it transforms back to 3x3 once. Where the
//          slab is one run, its inputs serve several blocks, whose sums are few and stay in the
//          cache.
// Order    Runs in order; the shapes alone decide them.
#include "kernels/conv/engine_parts.hpp"
#include "kernels/conv/weight_blocks.hpp"
#include "kernels/conv/winograd_tiles.hpp"
#include "kernels/simd/product.hpp"

namespace ht {
namespace {

using namespace winograd;

constexpr int64_t kRunTiles = 64, kNarrowTiles = 32, kMostTilesOfOneRun = 256;
constexpr int64_t kBlockChannels = 128, kOutputsOfOneRun = 48;

class WinogradWeightGradient {
 public:
  WinogradWeightGradient(const Correlation& op, Cpu cpu)
      : op_(op),
        cpu_(cpu),
        transforms_(simd_table<WinogradKernels>(cpu)),
        tiling_(op),
        is_one_run_(tiling_.count() <= kMostTilesOfOneRun &&
                    op.inputs() * op.outputs() > 128 * 128),
        run_tiles_(std::min(tiling_.count(), is_one_run_     ? kMostTilesOfOneRun
                                             : is_narrow(op) ? kNarrowTiles
                                                             : kRunTiles)),
        input_blocks_(Blocks::balanced(op.inputs(), kBlockChannels, kMaxLanes)),
        output_blocks_(Blocks::balanced(
            op.outputs(), is_one_run_ ? kOutputsOfOneRun : kBlockChannels, kMaxLanes)),
        groups_(Blocks::balanced(output_blocks_.count(), is_one_run_ ? 8 : 1)),
        slabs_(op, tiling_.count(), is_one_run_ ? 0 : kWinogradTile * kWinogradTile, tasks_a_slab(),
               layout_),
        x_points_(point_stride(run_tiles_ * input_blocks_.size)),
        dy_points_(point_stride(run_tiles_ * output_blocks_.size)),
        sum_points_(point_stride(output_blocks_.size * input_blocks_.size)) {
    x_ = reserve_each(layout_, kWinogradPoints * x_points_, cpu);
    dy_ = reserve_each(layout_, kWinogradPoints * dy_points_, cpu);
    sums_ = reserve_each(layout_, kWinogradPoints * sum_points_, cpu);
    taps_ = reserve_each(layout_, kMaxLanes * kTaps * input_blocks_.size, cpu);
    weight_blocks_ = {op.w, kMaxLanes, input_blocks_.size, cpu, layout_};
  }

  size_t workspace_bytes() const { return layout_.bytes(); }

  void operator()(std::byte* workspace) const {
    const int64_t height = tiling_.height_of(run_tiles_), width = tiling_.width_of(run_tiles_);
    const Patterns lines =
        is_one_run_ ? Patterns{{op_.w, {1, output_blocks_.size, 3, 3, input_blocks_.size}}}
                    : Patterns{{},
                               {op_.x, {1, height + 2, width + 2, input_blocks_.size}},
                               {op_.y, {1, height, width, output_blocks_.size}}};
    cpu_.parallel_for(slabs_.count() * tasks_a_slab(), [&](int64_t task, int thread) {
      Digits digits(task);
      const Range inputs = digits.take(input_blocks_), group = digits.take(groups_);
      for (int64_t block = group.first; block < group.end(); ++block) {
        const WeightBlocks::Place place{0, output_blocks_[block], inputs};
        add_up_slab({workspace, thread}, slabs_.pieces(digits.rest()), place, block == group.first,
                    lines);
        write({workspace, thread}, slabs_.partial(workspace, digits.rest()), place);
      }
    });
    slabs_.add_up(workspace, cpu_);
  }

 private:
  struct Patterns {
    LinePattern w, x, dy;
  };

  int64_t tasks_a_slab() const { return groups_.count() * input_blocks_.count(); }

  void add_up_slab(Scratch scratch, Range tiles, WeightBlocks::Place place, bool has_new_inputs,
                   const Patterns& lines) const {
    const Range inputs = place.inputs, outputs = place.outputs;
    const int64_t stride = input_blocks_.size;
    const Blocks runs = Blocks::balanced(tiles.count, run_tiles_);
    if (runs.count() == 0) std::fill_n(scratch[sums_], kWinogradPoints * sum_points_, 0.F);
    for (int64_t index = 0; index < runs.count(); ++index) {
      const Range run{tiles.first + runs[index].first, runs[index].count};
      tiling_.for_each(run, [&](int64_t tile, Tiling::Place at) {
        if (has_new_inputs)
          transforms_.from_input(input_tile(op_, at, inputs),
                                 {scratch[x_] + tile * stride, x_points_});
        transforms_.from_output_gradient(output_tile(op_, at, outputs),
                                         {scratch[dy_] + tile * output_blocks_.size, dy_points_});
      });
      const Tiling::Place next = tiling_[run.end()];
      const Lines later = is_one_run_ ? lines.w.at(0, outputs.first, 0, 0, inputs.first)
                                      : lines.x.at(next.sample, next.h - op_.pad_top,
                                                   next.w - op_.pad_left, inputs.first);
      const Lines next_dy = lines.dy.at(next.sample, next.h, next.w, outputs.first);
      for (int point = 0; point < kWinogradPoints; ++point)
        simd_table<ProductKernels>(cpu_).multiply(
            {.a = scratch[dy_] + point * dy_points_,
             .a_row_stride = 1,
             .a_step = output_blocks_.size,
             .b = scratch[x_] + point * x_points_,
             .b_step = stride,
             .c = scratch[sums_] + point * sum_points_,
             .c_stride = stride,
             .rows = outputs.count,
             .cols = inputs.count,
             .depth = run.count,
             .accumulate = index > 0,
             .next = scratch[x_] + (point + 1) * x_points_,
             .next_floats = x_points_,
             .later = later.part(point, kWinogradPoints),
             .after_that = next_dy.part(point, kWinogradPoints)});
    }
  }

  void write(Scratch scratch, const View& partial, WeightBlocks::Place place) const {
    const int64_t stride = input_blocks_.size;
    for (int64_t first = 0; first < place.outputs.count; first += kMaxLanes) {
      const int64_t count = std::min(kMaxLanes, place.outputs.count - first);
      for (int64_t k = 0; k < count; ++k)
        transforms_.to_weight_gradient({scratch[sums_] + (first + k) * stride, sum_points_},
                                       scratch[taps_] + k * kTaps * stride, stride,
                                       place.inputs.count);
      const View block =
          View::dense(scratch[taps_], DType::f32, std::array<int64_t, 4>{count, 3, 3, stride});
      weight_blocks_.write(block, partial, {0, {place.outputs.first + first, count}, place.inputs},
                           scratch.workspace, scratch.thread);
    }
  }

  Correlation op_;
  Cpu cpu_;
  const WinogradKernels& transforms_;
  Tiling tiling_;
  bool is_one_run_;
  int64_t run_tiles_;
  Blocks input_blocks_, output_blocks_, groups_;  // the last, of output blocks
  WorkspaceLayout layout_;
  WeightBlocks weight_blocks_;
  Slabs slabs_;
  int64_t x_points_, dy_points_, sum_points_;
  Slot<float> x_, dy_, sums_, taps_;
};

}  // namespace

Plan plan_winograd_weight_gradient(const Correlation& op, Cpu cpu) {
  return Plan::of(WinogradWeightGradient(op, cpu));
}

}  // namespace ht

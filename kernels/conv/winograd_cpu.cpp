// 3x3 convolution by Winograd's F(4x4, 3x3): 36 multiplications for 16 outputs, in place of 144.
//
// Task     A run of tiles, from the input transform, through 36 matrix products over channels, to
//          the output transform, for a group of the outputs.
// Weights  Transformed, they are four times the size. Few are transformed once, at the start. Many
//          would then come from memory for each run, so each task transforms them as it goes.
// Order    Tiles are anchored to the whole output's rows, and channels are summed in fixed chunks,
//          so an output's bits depend on neither its band, its batch nor the choice above.
#include "kernels/conv/engine_parts.hpp"
#include "kernels/conv/weight_blocks.hpp"
#include "kernels/conv/winograd_tiles.hpp"
#include "kernels/simd/product.hpp"

namespace ht {
namespace {

using namespace winograd;

// The error of a long sum is magnified by the output transform, so chunks are short.
constexpr int64_t kChunkChannels = 128;
constexpr int64_t kBlockOutputs = 64;
constexpr int kSide = 6;  // of a transformed tile
// Tiles in a run: enough to repay a transform of the weights, or few enough to stay in the cache.
constexpr int64_t kLateTiles = 96, kEarlyTiles = 48, kNarrowTiles = 24;
constexpr int64_t kMostEarlyWeights = int64_t{256} * 256;  // a tap

// Enough tasks to keep the threads evenly busy. Each group transforms the inputs again.
Blocks groups_for(int64_t blocks, int64_t runs, int threads) {
  int64_t groups = 1;
  while (groups < blocks && runs * groups < int64_t{6} * threads &&
         (runs * groups % threads != 0 || (blocks % groups != 0 && blocks < 6 * groups)))
    ++groups;
  return Blocks::balanced(blocks, std::max<int64_t>(divide_up(blocks, groups), 1));
}

class Winograd {
 public:
  Winograd(const Correlation& op, Cpu cpu)
      : op_(op),
        cpu_(cpu),
        products_(simd_table<ProductKernels>(cpu)),
        transforms_(simd_table<WinogradKernels>(cpu)),
        tiling_(op),
        is_late_(op.inputs() * op.outputs() > kMostEarlyWeights || tiling_.count() <= kLateTiles),
        runs_(Blocks::balanced(tiling_.count(), is_late_        ? kLateTiles
                                                : is_narrow(op) ? kNarrowTiles
                                                                : kEarlyTiles)),
        panel_(std::min(products_.panel, round_up(op.outputs(), products_.lanes))),
        blocks_(Blocks::balanced(op.outputs(), kBlockOutputs, panel_)),
        chunks_{op.inputs(), std::min(kChunkChannels, round_up(op.inputs(), kMaxLanes))},
        groups_(groups_for(blocks_.count(), runs_.count(), cpu.threads)),
        tap_stride_(point_stride(chunks_.size * blocks_.size)),
        weight_points_(point_stride((is_late_ ? chunks_.size : op.inputs()) * blocks_.size)),
        input_points_(point_stride(runs_.size * chunks_.size * chunks_.count())),
        sum_points_(point_stride(runs_.size * blocks_.size)) {
    weights_ = is_late_ ? reserve_each(layout_, kSide * weight_points_, cpu)
                        : layout_.reserve(kWinogradPoints * weight_points_, blocks_.count());
    inputs_ = reserve_each(layout_, kWinogradPoints * input_points_, cpu);
    sums_ = reserve_each(layout_, kWinogradPoints * sum_points_, cpu);
    taps_ = reserve_each(layout_, kTaps * tap_stride_, cpu);
    const bool runs_along_inputs = std::abs(op.w.strides[4]) < std::abs(op.w.strides[1]);
    piece_outputs_ = runs_along_inputs ? products_.lanes : panel_;
    piece_inputs_ = runs_along_inputs ? chunks_.size : kMaxLanes;
    weight_blocks_ = {op.w, panel_, chunks_.size, cpu, layout_};
    biases_ = reserve_each(layout_, blocks_.size, cpu);
  }

  size_t workspace_bytes() const { return layout_.bytes(); }

  void operator()(std::byte* workspace) const {
    if (!is_late_)
      cpu_.parallel_for(blocks_.count() * chunks_.count(), [&](int64_t task, int thread) {
        Digits digits(task);
        const Range chunk = digits.take(chunks_), block = digits.take(blocks_);
        pack_taps({workspace, thread}, block, chunk);
        for (int row = 0; row < kSide; ++row)
          transform_taps({workspace, thread}, block, chunk, row,
                         early_weights(workspace, block, chunk, row * kSide));
      });
    const Patterns lines = make_patterns();
    cpu_.parallel_for(runs_.count() * groups_.count(), [&](int64_t task, int thread) {
      Digits digits(task);
      const Range group = digits.take(groups_);
      compute({workspace, thread}, digits.take(runs_), group, lines);
    });
  }

 private:
  struct Patterns {
    LinePattern w, x, y, residual;
  };

  Patterns make_patterns() const {
    if (is_late_) return {{op_.w, {1, blocks_.size, 3, 3, chunks_.size}}};
    const int64_t height = tiling_.height_of(runs_.size), width = tiling_.width_of(runs_.size);
    return {{},
            {op_.x, {1, height + 2, width + 2, op_.inputs()}},
            {op_.y, {1, height, width, blocks_.size}},
            {op_.residual, {1, height, width, blocks_.size}}};
  }

  // Each tap gets [panel][input][panel's columns]. Pieces are long in the way that memory runs.
  void pack_taps(Scratch scratch, Range block, Range chunk) const {
    if (block.count % panel_ != 0) std::fill_n(scratch[taps_], kTaps * tap_stride_, 0.F);
    const Blocks outputs{block.count, piece_outputs_}, inputs{chunk.count, piece_inputs_};
    for (int64_t piece = 0; piece < outputs.count() * inputs.count(); ++piece) {
      Digits digits(piece);
      const Range k = digits.take(outputs), c = digits.take(inputs);
      const int64_t column = k.first % panel_;
      float* to = scratch[taps_] + (k.first - column) * chunk.count + c.first * panel_ + column;
      weight_blocks_.pack(op_.w,
                          {0, {block.first + k.first, k.count}, {chunk.first + c.first, c.count}},
                          {to, tap_stride_, panel_}, scratch.workspace, scratch.thread);
    }
  }

  void transform_taps(Scratch scratch, Range block, Range chunk, int row, float* to) const {
    transforms_.from_weights(scratch[taps_], tap_stride_, row, {to, weight_points_},
                             round_up(block.count, panel_) * chunk.count);
  }

  // They lie in the order in which a run reads them.
  float* early_weights(std::byte* workspace, Range block, Range chunk, int point) const {
    return weights_.in(workspace, block.first / blocks_.size) + point * weight_points_ +
           chunk.first * blocks_.size;
  }

  // [tile][channel]
  float* inputs(Scratch scratch, Range chunk, int point) const {
    return scratch[inputs_] + point * input_points_ + chunk.first * runs_.size;
  }

  void compute(Scratch scratch, Range run, Range group, const Patterns& lines) const {
    tiling_.for_each(run, [&](int64_t tile, Tiling::Place place) {
      for (int64_t index = 0; index < chunks_.count(); ++index)
        transforms_.from_input(
            input_tile(op_, place, chunks_[index]),
            {inputs(scratch, chunks_[index], 0) + tile * chunks_.size, input_points_});
    });
    for (int64_t block = group.first; block < group.end(); ++block) {
      if (is_late_)
        multiply_late(scratch, run, blocks_[block], lines.w);
      else
        multiply_early(scratch, run, block, lines);
      write_outputs(scratch, run, blocks_[block]);
    }
  }

  void multiply_late(Scratch scratch, Range run, Range block, const LinePattern& weights) const {
    for (int64_t index = 0; index < chunks_.count(); ++index) {
      const Range chunk = chunks_[index], next = chunks_[(index + 1) % chunks_.count()];
      const Lines later =
          weights.at(0, next.first > 0 ? block.first : block.end(), 0, 0, next.first);
      pack_taps(scratch, block, chunk);
      for (int point = 0; point < kWinogradPoints; ++point) {
        if (point % kSide == 0)
          transform_taps(scratch, block, chunk, point / kSide, scratch[weights_]);
        multiply(scratch, run, block, chunk, point,
                 {.b = scratch[weights_] + point % kSide * weight_points_,
                  .next = point + 1 < kWinogradPoints ? inputs(scratch, chunk, point + 1)
                                                      : inputs(scratch, next, 0),
                  .next_floats = run.count * chunks_.size,
                  .later = later.part(point, kWinogradPoints)});
      }
    }
  }

  void multiply_early(Scratch scratch, Range run, int64_t index, const Patterns& lines) const {
    const Range block = blocks_[index];
    // This thread's next run, if all keep pace.
    const Tiling::Place here = tiling_[run.first],
                        next = tiling_[run.first + cpu_.threads * runs_.size];
    const Lines later[] = {lines.x.at(next.sample, next.h - op_.pad_top, next.w - op_.pad_left)
                               .part(index, blocks_.count()),
                           lines.residual.at(here.sample, here.h, here.w, block.first),
                           lines.y.at(here.sample, here.h, here.w, block.first)};
    const int64_t steps_each = kWinogradPoints / std::ssize(later) * chunks_.count();
    for (int point = 0, step = 0; point < kWinogradPoints; ++point) {
      for (int64_t which = 0; which < chunks_.count(); ++which, ++step) {
        const Range chunk = chunks_[which];
        const float* weights = early_weights(scratch.workspace, block, chunk, point);
        multiply(scratch, run, block, chunk, point,
                 {.b = weights,
                  .next = weights + chunk.count * blocks_.size,
                  .next_floats = chunk.count * blocks_.size,
                  .later = later[step / steps_each].part(step % steps_each, steps_each)});
      }
    }
  }

  // `given` has the weights, and what to fetch meanwhile.
  void multiply(Scratch scratch, Range run, Range block, Range chunk, int point,
                const Product& given) const {
    const Blocks panels{block.count, panel_};
    const int64_t count = panels.count(), share = given.next_floats / count;
    for (int64_t index = 0; index < count; ++index)
      products_.multiply({.a = inputs(scratch, chunk, point),
                          .a_row_stride = chunks_.size,
                          .b = given.b + panels[index].first * chunk.count,
                          .b_step = panel_,
                          .c = scratch[sums_] + point * sum_points_ + panels[index].first,
                          .c_stride = blocks_.size,
                          .rows = run.count,
                          .cols = panels[index].count,
                          .depth = chunk.count,
                          .accumulate = chunk.first > 0,
                          .next = given.next + index * share,
                          .next_floats = share,
                          .later = given.later.part(index, count)});
  }

  void write_outputs(Scratch scratch, Range run, Range outputs) const {
    int64_t sample = -1;
    const float* biases = nullptr;
    Image residual;
    tiling_.for_each(run, [&](int64_t tile, Tiling::Place place) {
      if (place.sample != sample) {
        sample = place.sample;
        biases = pack_biases(op_, sample, outputs, scratch[biases_], cpu_);
        residual = Image::of(op_.residual, sample, outputs.first);
      }
      transforms_.to_output({scratch[sums_] + tile * blocks_.size, sum_points_}, biases, residual,
                            output_tile(op_, place, outputs));
    });
  }

  Correlation op_;
  Cpu cpu_;
  const ProductKernels& products_;
  const WinogradKernels& transforms_;
  Tiling tiling_;
  bool is_late_;
  Blocks runs_;
  int64_t panel_;
  Blocks blocks_, chunks_;  // of outputs, and of inputs
  Blocks groups_;           // of blocks
  int64_t tap_stride_, weight_points_, input_points_, sum_points_;
  int64_t piece_outputs_, piece_inputs_;
  WorkspaceLayout layout_;
  WeightBlocks weight_blocks_;
  Slot<float> weights_, inputs_, sums_, taps_, biases_;
};

}  // namespace

Plan plan_winograd(const Correlation& op, Cpu cpu) { return Plan::of(Winograd(op, cpu)); }

}  // namespace ht

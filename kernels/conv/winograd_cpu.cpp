// 3x3 convolution by Winograd's F(4x4, 3x3): 36 multiplications for 16 outputs, in place of 144.
//
// Task     A run of tiles, few enough to stay in the second-level cache from the input transform,
//          through 36 matrix products over channels, to the output transform.
// Order    Tiles are anchored to the whole output's rows, and channels are summed in fixed chunks,
//          so an output's bits depend on neither its band nor its batch.
#include "kernels/conv/engine_parts.hpp"
#include "kernels/conv/weight_blocks.hpp"
#include "kernels/conv/winograd_simd.hpp"
#include "kernels/simd/product.hpp"

namespace ht {
namespace {

constexpr int kTaps = 9;

// The error of a long sum is magnified by the output transform, so chunks are short.
constexpr int64_t kChunkChannels = 128;

// An odd number of cache lines, so that the 36 points of a tile fall in different cache sets.
int64_t point_stride(int64_t floats) { return (divide_up(floats, kMaxLanes) | 1) * kMaxLanes; }

// The 4x4 output tiles of a batch, in reading order.
class Tiling {
 public:
  struct Place {
    int64_t sample, h, w;
  };

  explicit Tiling(const Correlation& op)
      : rows_above_(op.first_row % kWinogradTile),
        down_(op.y.shape[1] == 0 ? 0 : divide_up(rows_above_ + op.y.shape[1], kWinogradTile)),
        across_(divide_up(op.y.shape[2], kWinogradTile)),
        count_(op.y.shape[0] * down_ * across_) {}

  int64_t count() const { return count_; }

  // Calls visit(index within the run, place).
  template <class Visit>
  void for_each(Range run, const Visit& visit) const {
    Digits digits(run.first);
    int64_t col = digits.take(across_);
    int64_t row = digits.take(down_);
    int64_t sample = digits.rest();
    for (int64_t index = 0; index < run.count; ++index) {
      visit(index, Place{sample, row * kWinogradTile - rows_above_, col * kWinogradTile});
      if (++col < across_) continue;
      col = 0;
      if (++row < down_) continue;
      row = 0;
      ++sample;
    }
  }

 private:
  int64_t rows_above_, down_, across_, count_;
};

ImageTile input_tile(const Correlation& op, Tiling::Place place, Range channels) {
  return {Image::of(op.x, place.sample, channels.first), place.h - op.pad_top,
          place.w - op.pad_left, channels.count};
}

ImageTile output_tile(const Correlation& op, Tiling::Place place, Range channels) {
  return {Image::of(op.y, place.sample, channels.first), place.h, place.w, channels.count};
}

class Winograd {
 public:
  Winograd(const Correlation& op, Cpu cpu)
      : op_(op),
        cpu_(cpu),
        products_(simd_table<ProductKernels>(cpu)),
        transforms_(simd_table<WinogradKernels>(cpu)),
        tiling_(op),
        runs_(Blocks::balanced(tiling_.count(), op.inputs() * op.outputs() > 128 * 128 ? 48 : 24)),
        panels_{op.outputs(), std::min(products_.panel, round_up(op.outputs(), products_.lanes))},
        output_blocks_(Blocks::balanced(op.outputs(), 64, panels_.size)),
        input_stride_(round_up(op.inputs(), kMaxLanes)),
        weight_points_(point_stride(op.inputs() * panels_.size)),
        input_points_(point_stride(runs_.size * input_stride_)),
        sum_points_(point_stride(runs_.size * output_blocks_.size)) {
    weights_ = layout_.reserve(kWinogradPoints * weight_points_, panels_.count());
    inputs_ = layout_.reserve(kWinogradPoints * input_points_, cpu.threads);
    sums_ = layout_.reserve(kWinogradPoints * sum_points_, cpu.threads);
    taps_ = layout_.reserve(kTaps * kMaxLanes * panels_.size, cpu.threads);
    weight_blocks_ = {op.w, panels_.size, kMaxLanes, cpu, layout_};
    biases_ = layout_.reserve(output_blocks_.size, cpu.threads);
  }

  size_t workspace_bytes() const { return layout_.bytes(); }

  void operator()(std::byte* workspace) const {
    const Blocks chunks{op_.inputs(), kMaxLanes};
    cpu_.parallel_for(panels_.count() * chunks.count(), [&](int64_t task, int thread) {
      Digits digits(task);
      const Range chunk = digits.take(chunks);
      transform_weights(workspace, digits.rest(), chunk, thread);
    });
    cpu_.parallel_for(runs_.count(),
                      [&](int64_t run, int thread) { compute_run(workspace, runs_[run], thread); });
  }

 private:
  // Into [panel][point][input][panel's columns].
  void transform_weights(std::byte* workspace, int64_t index, Range chunk, int thread) const {
    const Range panel = panels_[index];
    float* taps = taps_.in(workspace, thread);
    const int64_t floats = chunk.count * panels_.size;
    if (panel.count < panels_.size) std::fill_n(taps, kTaps * floats, 0.F);
    weight_blocks_.pack(op_.w, {0, panel, chunk}, taps, panels_.size, workspace, thread);
    transforms_.from_weights(
        taps, floats, {weights_.in(workspace, index) + chunk.first * panels_.size, weight_points_},
        floats);
  }

  void compute_run(std::byte* workspace, Range run, int thread) const {
    float* inputs = inputs_.in(workspace, thread);
    tiling_.for_each(run, [&](int64_t tile, Tiling::Place place) {
      transforms_.from_input(input_tile(op_, place, {0, op_.inputs()}),
                             {inputs + tile * input_stride_, input_points_});
    });
    for (int64_t block = 0; block < output_blocks_.count(); ++block) {
      multiply(workspace, run.count, output_blocks_[block], thread);
      write_outputs(workspace, run, output_blocks_[block], thread);
    }
  }

  void multiply(std::byte* workspace, int64_t tiles, Range outputs, int thread) const {
    const float* inputs = inputs_.in(workspace, thread);
    float* sums = sums_.in(workspace, thread);
    for (int point = 0; point < kWinogradPoints; ++point) {
      for (int64_t k = 0, panel = outputs.first / panels_.size; k < outputs.count;
           k += panels_.size, ++panel) {
        const float* weights = weights_.in(workspace, panel) + point * weight_points_;
        for (int64_t c = 0; c < op_.inputs(); c += kChunkChannels)
          products_.multiply({.a = inputs + point * input_points_ + c,
                              .a_row_stride = input_stride_,
                              .b = weights + c * panels_.size,
                              .b_step = panels_.size,
                              .c = sums + point * sum_points_ + k,
                              .c_stride = output_blocks_.size,
                              .rows = tiles,
                              .cols = std::min(panels_.size, outputs.count - k),
                              .depth = std::min(kChunkChannels, op_.inputs() - c),
                              .accumulate = c > 0});
      }
    }
  }

  void write_outputs(std::byte* workspace, Range run, Range outputs, int thread) const {
    float* sums = sums_.in(workspace, thread);
    int64_t sample = -1;
    const float* biases = nullptr;
    Image residual;
    tiling_.for_each(run, [&](int64_t tile, Tiling::Place place) {
      if (place.sample != sample) {
        sample = place.sample;
        biases = pack_biases(op_, sample, outputs, biases_.in(workspace, thread), cpu_);
        residual = Image::of(op_.residual, sample, outputs.first);
      }
      transforms_.to_output({sums + tile * output_blocks_.size, sum_points_}, biases, residual,
                            output_tile(op_, place, outputs));
    });
  }

  Correlation op_;
  Cpu cpu_;
  const ProductKernels& products_;
  const WinogradKernels& transforms_;
  Tiling tiling_;
  Blocks runs_, panels_, output_blocks_;
  int64_t input_stride_, weight_points_, input_points_, sum_points_;
  WorkspaceLayout layout_;
  WeightBlocks weight_blocks_;
  Slot<float> weights_, inputs_, sums_, taps_, biases_;
};

// At each point, sums[k, c] = sum over tiles of dy[tile, k] * x[tile, c]. A task keeps one block of
// these over a slab of tiles, and transforms it back to 3x3 once.
class WinogradWeightGradient {
 public:
  WinogradWeightGradient(const Correlation& op, Cpu cpu)
      : op_(op),
        cpu_(cpu),
        tiling_(op),
        output_blocks_(Blocks::balanced(op.outputs(), 128, kMaxLanes)),
        input_blocks_(Blocks::balanced(op.inputs(), 128, kMaxLanes)),
        slabs_(op, tiling_.count(), int64_t{kWinogradTile} * kWinogradTile, tasks_a_slab(),
               layout_),
        x_points_(point_stride(kRunTiles * input_blocks_.size)),
        dy_points_(point_stride(kRunTiles * output_blocks_.size)),
        sum_points_(point_stride(output_blocks_.size * input_blocks_.size)) {
    x_ = layout_.reserve(kWinogradPoints * x_points_, cpu.threads);
    dy_ = layout_.reserve(kWinogradPoints * dy_points_, cpu.threads);
    sums_ = layout_.reserve(kWinogradPoints * sum_points_, cpu.threads);
    taps_ = layout_.reserve(kMaxLanes * kTaps * input_blocks_.size, cpu.threads);
    weight_blocks_ = {op.w, kMaxLanes, input_blocks_.size, cpu, layout_};
  }

  size_t workspace_bytes() const { return layout_.bytes(); }

  void operator()(std::byte* workspace) const {
    cpu_.parallel_for(slabs_.count() * tasks_a_slab(),
                      [&](int64_t task, int thread) { compute_partial(workspace, task, thread); });
    slabs_.add_up(workspace, cpu_);
  }

 private:
  static constexpr int64_t kRunTiles = 64;

  int64_t tasks_a_slab() const { return output_blocks_.count() * input_blocks_.count(); }

  void compute_partial(std::byte* workspace, int64_t task, int thread) const {
    const auto& products = simd_table<ProductKernels>(cpu_);
    const auto& transforms = simd_table<WinogradKernels>(cpu_);
    Digits digits(task);
    const Range inputs = digits.take(input_blocks_);
    const Range outputs = digits.take(output_blocks_);
    const int64_t slab = digits.rest();
    float* x = x_.in(workspace, thread);
    float* dy = dy_.in(workspace, thread);
    float* sums = sums_.in(workspace, thread);
    const int64_t stride = input_blocks_.size;

    const Range tiles = slabs_.pieces(slab);
    const Blocks runs = Blocks::balanced(tiles.count, kRunTiles);
    if (runs.count() == 0) std::fill_n(sums, kWinogradPoints * sum_points_, 0.F);
    for (int64_t index = 0; index < runs.count(); ++index) {
      const Range run{tiles.first + runs[index].first, runs[index].count};
      tiling_.for_each(run, [&](int64_t tile, Tiling::Place place) {
        transforms.from_input(input_tile(op_, place, inputs), {x + tile * stride, x_points_});
        transforms.from_output_gradient(output_tile(op_, place, outputs),
                                        {dy + tile * output_blocks_.size, dy_points_});
      });
      for (int point = 0; point < kWinogradPoints; ++point)
        products.multiply({.a = dy + point * dy_points_,
                           .a_row_stride = 1,
                           .a_step = output_blocks_.size,
                           .b = x + point * x_points_,
                           .b_step = stride,
                           .c = sums + point * sum_points_,
                           .c_stride = stride,
                           .rows = outputs.count,
                           .cols = inputs.count,
                           .depth = run.count,
                           .accumulate = index > 0});
    }

    const View partial = slabs_.partial(workspace, slab);
    float* taps = taps_.in(workspace, thread);
    for (int64_t first = 0; first < outputs.count; first += kMaxLanes) {
      const int64_t count = std::min(kMaxLanes, outputs.count - first);
      for (int64_t k = 0; k < count; ++k)
        transforms.to_weight_gradient({sums + (first + k) * stride, sum_points_},
                                      taps + k * kTaps * stride, stride, inputs.count);
      const View block = View::dense(taps, DType::f32, std::array<int64_t, 4>{count, 3, 3, stride});
      weight_blocks_.write(block, partial, {0, {outputs.first + first, count}, inputs}, workspace,
                           thread);
    }
  }

  Correlation op_;
  Cpu cpu_;
  Tiling tiling_;
  Blocks output_blocks_, input_blocks_;
  WorkspaceLayout layout_;
  WeightBlocks weight_blocks_;
  Slabs slabs_;
  int64_t x_points_, dy_points_, sum_points_;
  Slot<float> x_, dy_, sums_, taps_;
};

}  // namespace

Plan plan_winograd(const Correlation& op, Cpu cpu) { return Plan::of(Winograd(op, cpu)); }

Plan plan_winograd_weight_gradient(const Correlation& op, Cpu cpu) {
  return Plan::of(WinogradWeightGradient(op, cpu));
}

}  // namespace ht

#include <cmath>
#include <numeric>

#include "kernels/reduce/reduce.hpp"
#include "kernels/reduce/reduce_simd.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {

// Sums fixed blocks of pixels, then a sample's blocks, then the samples.
Plan plan_on_cpu(const ChannelSums& op, Cpu cpu) {
  constexpr int64_t kBlockPixels = 2048, kChunkChannels = 512;
  const int64_t samples = op.x.shape[0];
  const int64_t channels = op.x.shape[3];
  const int64_t stride = round_up(channels, kMaxLanes);
  const auto blocks = PixelBlocks::of(op.x.shape[1], op.x.shape[2], kBlockPixels, kBlockPixels);
  const Blocks chunks = Blocks::balanced(channels, kChunkChannels, kMaxLanes);

  WorkspaceLayout layout;
  const auto block_slot = layout.reserve(stride, samples * blocks.count());
  const auto sample_slot = layout.reserve(stride, samples);
  const auto total_slot = layout.reserve(stride);

  const auto run = [=](std::byte* workspace) {
    const auto& kernels = simd_table<ReduceKernels>(cpu);
    const auto& tiles = simd_table<TileKernels>(cpu);
    std::fill_n(workspace, layout.bytes(), std::byte{0});
    cpu.parallel_for(samples * blocks.count() * chunks.count(), [&](int64_t task, int) {
      Digits digits(task);
      const Range chunk = digits.take(chunks);
      float* sums = block_slot.in(workspace, digits.rest()) + chunk.first;
      const Range cols = digits.take(blocks.cols);
      const Range rows = digits.take(blocks.rows);
      for (int64_t row = rows.first; row < rows.end(); ++row)
        kernels.add_column_sums(Matrix::of(op.x, digits.rest(), row, cols.first, chunk.first),
                                cols.count, chunk.count, sums);
    });
    for (int64_t sample = 0; sample < samples; ++sample)
      kernels.add_column_sums(
          Matrix::of_floats(block_slot.in(workspace, sample * blocks.count()), stride),
          blocks.count(), stride, sample_slot.in(workspace, sample));
    const Matrix per_sample = Matrix::of_floats(sample_slot.in(workspace), stride);
    if (op.per_sample) tiles.copy(per_sample, Matrix::of(op.per_sample), samples, channels);
    if (op.total) {
      kernels.add_column_sums(per_sample, samples, stride, total_slot.in(workspace));
      tiles.copy(Matrix::of_floats(total_slot.in(workspace)), Matrix::of(op.total), 1, channels);
    }
  };
  return channels == 0 ? Plan() : Plan(layout.bytes(), run);
}

Plan plan_on_cpu(const MseLoss& op, Cpu cpu) {
  return Plan([=](std::byte*) {
    const auto& kernels = simd_table<ReduceKernels>(cpu);
    const Blocks blocks{op.prediction.shape[1], 4096};
    const auto elements = static_cast<double>(blocks.total);
    cpu.parallel_for(op.prediction.shape[0], [&](int64_t sample, int) {
      double sum = 0;
      for (int64_t index = 0; index < blocks.count(); ++index) {
        const Range block = blocks[index];
        sum += kernels.squared_distance(Matrix::of(op.prediction, sample, block.first),
                                        Matrix::of(op.target, sample, block.first), block.count,
                                        Matrix::of(op.dprediction, sample, block.first),
                                        static_cast<float>(2 / elements));
      }
      const auto mean = static_cast<float>(sum / elements);
      simd_table<TileKernels>(cpu).copy(Matrix::of_floats(&mean), Matrix::of(op.losses, sample), 1,
                                        1);
    });
  });
}

Plan plan_on_cpu(BlockSquares op, Cpu cpu) {
  return Plan([op = std::move(op), cpu](std::byte*) {
    const auto& kernels = simd_table<ReduceKernels>(cpu);
    cpu.parallel_for(std::ssize(op.arrays), [&](int64_t task, int) {
      const BlockSquares::Array& array = op.arrays[task];
      const Blocks blocks{array.count, op.block};
      for (int64_t i = 0; i < blocks.count(); ++i)
        array.sums[i] = static_cast<float>(kernels.squared_distance(
            Matrix::of_floats(array.values + blocks[i].first), {}, blocks[i].count, {}, 0));
    });
  });
}

Plan plan_on_cpu(const Root& op, Cpu) {
  return Plan([op](std::byte*) {
    const double factor = op.scale ? std::abs(op.scale.element<float>()) : 1;
    const double total = std::accumulate(op.sums, op.sums + op.count, 0.0);
    op.norm.element<float>() = static_cast<float>(std::sqrt(total) * factor);
  });
}

}  // namespace ht

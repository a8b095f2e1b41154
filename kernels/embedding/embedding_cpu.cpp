#include <cmath>

#include "kernels/embedding/embedding.hpp"
#include "kernels/reduce/reduce_simd.hpp"
#include "kernels/simd/tiles.hpp"
#include "runtime/fault.hpp"

namespace ht {
namespace {

constexpr int64_t kChunk = 256;  // floats of a row that are held on the stack

void check_indices(const Embedding& op) {
  for (int64_t n = 0; n < op.indices.shape[0]; ++n) {
    const int64_t index = op.indices.element<int64_t>(n);
    if (index < 0 || index >= op.table.shape[0])
      Fault{Fault::kEmbeddingIndex, index, n, op.table.shape[0] - 1}.report();
  }
}

void look_up(const Embedding& op, Cpu cpu) {
  const auto& tiles = simd_table<TileKernels>(cpu);
  for (int64_t n = 0; n < op.indices.shape[0]; ++n)
    tiles.copy(Matrix::of(op.table, op.indices.element<int64_t>(n)), Matrix::of(op.rows, n), 1,
               op.table.shape[1]);
}

// Each row of the table collects its own terms, so the order of a sum is fixed.
void collect_gradients(const Embedding& op, Cpu cpu) {
  const Blocks chunks{op.table.shape[1], kChunk};
  cpu.parallel_for(op.table.shape[0] * chunks.count(), [&](int64_t task, int) {
    Digits digits(task);
    const Range chunk = digits.take(chunks);
    const int64_t row = digits.rest();
    float sums[kChunk] = {};
    for (int64_t n = 0; n < op.indices.shape[0]; ++n)
      if (op.indices.element<int64_t>(n) == row)
        simd_table<ReduceKernels>(cpu).add_column_sums(Matrix::of(op.rows, n, chunk.first), 1,
                                                       chunk.count, sums);
    simd_table<TileKernels>(cpu).copy(Matrix::of_floats(sums),
                                      Matrix::of(op.table, row, chunk.first), 1, chunk.count);
  });
}

// In fp64, since an angle near 1000 has only four good decimals in fp32.
float sinusoid(const ht_timestep_embedding_desc& desc, double timestep, int64_t col, int64_t half) {
  if (col >= 2 * half) return 0;
  const double exponent =
      static_cast<double>(col % half) / (static_cast<double>(half) - desc.frequency_shift);
  const double angle = timestep * std::pow(double{desc.max_period}, -exponent);
  const bool is_cosine = (col < half) == (desc.cosines_first != 0);
  return static_cast<float>(is_cosine ? std::cos(angle) : std::sin(angle));
}

}  // namespace

Plan plan_on_cpu(const Embedding& op, Cpu cpu) {
  return Plan([=](std::byte*) {
    check_indices(op);
    if (op.backward)
      collect_gradients(op, cpu);
    else
      look_up(op, cpu);
  });
}

Plan plan_on_cpu(const TimestepEmbedding& op, Cpu cpu) {
  return Plan([=](std::byte*) {
    const Blocks chunks{op.y.shape[1], kChunk};
    cpu.parallel_for(op.y.shape[0] * chunks.count(), [&](int64_t task, int) {
      Digits digits(task);
      const Range chunk = digits.take(chunks);
      const int64_t n = digits.rest();
      float values[kChunk];
      for (int64_t i = 0; i < chunk.count; ++i)
        values[i] =
            sinusoid(op.desc, op.timesteps.element<float>(n), chunk.first + i, chunks.total / 2);
      simd_table<TileKernels>(cpu).copy(Matrix::of_floats(values), Matrix::of(op.y, n, chunk.first),
                                        1, chunk.count);
    });
  });
}

}  // namespace ht

// Task     One block of c. Each step packs a slice of a and of b, and adds their product to fp32
//          sums; bias and residual join on the way out.
// Order    Slices of K have a fixed size, so a row's bits depend on neither M nor the blocking.
#include "kernels/gemm/gemm.hpp"
#include "kernels/simd/product.hpp"
#include "kernels/simd/scratch.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

constexpr int64_t kBlockRows = 192;
constexpr int64_t kBlockCols = 384;
constexpr int64_t kSliceDepth = 256;

}  // namespace

Plan plan_on_cpu(const Gemm& gemm, Cpu cpu) {
  const auto& products = simd_table<ProductKernels>(cpu);
  const auto& tiles = simd_table<TileKernels>(cpu);
  const Blocks row_blocks = Blocks::balanced(gemm.c.shape[0], kBlockRows);
  const Blocks col_blocks = Blocks::balanced(gemm.c.shape[1], kBlockCols, products.panel);
  const Blocks slices{gemm.a.shape[1], kSliceDepth};
  const int64_t depth = std::min(slices.total, kSliceDepth);
  const int64_t a_stride = round_up(depth, kMaxLanes);
  const bool paired = multiplies_pairs(cpu, gemm.a.dtype);

  WorkspaceLayout layout;
  const auto a_slot = reserve_each(layout, row_blocks.size * a_stride, cpu);
  const auto b_slot = reserve_each(layout, depth * products.panel, cpu);
  const auto sums_slot = reserve_each(layout, row_blocks.size * col_blocks.size, cpu);
  const auto bias_slot = reserve_each(layout, col_blocks.size, cpu);

  const auto run = [=, &products, &tiles](std::byte* workspace) {
    const LinePattern a_lines(gemm.a, {row_blocks.size, depth});
    const LinePattern b_lines(gemm.b, {depth, products.panel});
    const LinePattern c_lines(gemm.c, {row_blocks.size, col_blocks.size});
    cpu.parallel_for(row_blocks.count() * col_blocks.count(), [&](int64_t task, int thread) {
      Digits digits(task);
      const Range rows = digits.take(row_blocks);
      const Range cols = digits.take(col_blocks);
      float* a = a_slot.in(workspace, thread);
      float* b = b_slot.in(workspace, thread);
      float* sums = sums_slot.in(workspace, thread);
      if (slices.total == 0) std::fill_n(sums, rows.count * col_blocks.size, 0.F);

      const Blocks panels{cols.count, products.panel};
      for (int64_t slice = 0; slice < slices.count(); ++slice) {
        const Range inner = slices[slice];
        tiles.pack(Matrix::of(gemm.a, rows.first, inner.first), a, a_stride, rows.count,
                   inner.count);
        if (paired) products.pair_columns(a, a_stride, rows.count, inner.count);
        for (int64_t index = 0; index < panels.count(); ++index) {
          const Range panel = panels[index];
          tiles.pack(Matrix::of(gemm.b, inner.first, cols.first + panel.first), b, products.panel,
                     inner.count, panel.count);
          if (paired) products.pair_rows(b, products.panel, inner.count);
          const Lines next_b = panel.end() < cols.count
                                   ? b_lines.at(inner.first, cols.first + panel.end())
                               : inner.end() < slices.total ? b_lines.at(inner.end(), cols.first)
                                                            : Lines{};
          const Lines next_a_or_c = inner.end() < slices.total ? a_lines.at(rows.first, inner.end())
                                                               : c_lines.at(rows.first, cols.first);
          products.multiply({.a = a,
                             .a_row_stride = a_stride,
                             .b = b,
                             .b_step = products.panel,
                             .c = sums + panel.first,
                             .c_stride = col_blocks.size,
                             .rows = rows.count,
                             .cols = panel.count,
                             .depth = paired ? divide_up(inner.count, 2) : inner.count,
                             .accumulate = slice > 0,
                             .paired = paired,
                             .later = next_b,
                             .after_that = next_a_or_c.part(index, panels.count())});
        }
      }

      float* bias = gemm.bias ? bias_slot.in(workspace, thread) : nullptr;
      if (bias != nullptr) tiles.pack(Matrix::of(gemm.bias, cols.first), bias, 0, 1, cols.count);
      tiles.finish(sums, col_blocks.size, bias, Matrix::of(gemm.residual, rows.first, cols.first),
                   Matrix::of(gemm.c, rows.first, cols.first), rows.count, cols.count);
    });
  };
  return {layout.bytes(), run};
}

}  // namespace ht

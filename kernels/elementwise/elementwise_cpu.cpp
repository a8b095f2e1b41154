// Hands tiles of the last two dimensions to the vector code.
#include <cstring>

#include "kernels/elementwise/elementwise.hpp"
#include "kernels/elementwise/elementwise_simd.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

constexpr int64_t kTileElements = 16384;
constexpr int kLast = HT_MAX_RANK - 1;

// Same dtype: moves bits, so integers work and a NaN keeps its payload.
template <class Element>
void copy_bits(Matrix from, Matrix to, int64_t rows, int64_t cols) {
  for (int64_t row = 0; row < rows; ++row) {
    const auto* source = reinterpret_cast<const Element*>(from.from(row, 0).data);
    auto* target = reinterpret_cast<Element*>(to.from(row, 0).data);
    if (from.col_stride == 1 && to.col_stride == 1)
      std::memmove(target, source, cols * sizeof(Element));
    else
      for (int64_t col = 0; col < cols; ++col)
        target[col * to.col_stride] = source[col * from.col_stride];
  }
}

void copy_tile(Matrix from, Matrix to, int64_t rows, int64_t cols, Cpu cpu) {
  if (from.dtype != to.dtype || to.dtype == DType::f32)
    simd_table<TileKernels>(cpu).copy(from, to, rows, cols);
  else if (size_of(to.dtype) == 1)
    copy_bits<uint8_t>(from, to, rows, cols);
  else if (size_of(to.dtype) == 2)
    copy_bits<uint16_t>(from, to, rows, cols);
  else if (size_of(to.dtype) == 4)
    copy_bits<uint32_t>(from, to, rows, cols);
  else
    copy_bits<uint64_t>(from, to, rows, cols);
}

}  // namespace

void run_on_cpu(Elementwise op, Cpu cpu) {
  if (op.output.elements() == 0) return;
  op.simplify();
  const auto& shape = op.output.shape;
  // A tile keeps enough rows for a transposing copy to fill its vectors.
  const int64_t widest = kTileElements / std::min(shape[kLast - 1], kMaxLanes);
  const PixelBlocks tiles = PixelBlocks::of(shape[kLast - 1], shape[kLast], kTileElements, widest);
  const int64_t outer = shape[0] * shape[1] * shape[2] * shape[3];
  const int64_t total = outer * tiles.count();
  const Blocks runs{total,
                    std::max<int64_t>(1, kTileElements / (tiles.rows.size * tiles.cols.size))};
  const auto& kernels = simd_table<ElementwiseKernels>(cpu);

  cpu.parallel_for(runs.count(), [&](int64_t run, int) {
    Matrix inputs[kMaxElementwiseInputs];
    for (int64_t tile = runs[run].first; tile < runs[run].end(); ++tile) {
      Digits digits(tile);
      const Range cols = digits.take(tiles.cols);
      const Range rows = digits.take(tiles.rows);
      int64_t index[4];
      for (int dim = 3; dim >= 0; --dim) index[dim] = digits.take(shape[dim]);
      const auto window = [&](const View& view) {
        return Matrix::of(view, index[0], index[1], index[2], index[3], rows.first, cols.first);
      };
      std::ranges::transform(op.inputs, inputs, window);
      if (op.formula == Formula::copy)
        copy_tile(inputs[0], window(op.output), rows.count, cols.count, cpu);
      else
        kernels.apply({op.formula, op.low, op.high, inputs, static_cast<int>(op.inputs.size()),
                       window(op.output), rows.count, cols.count});
    }
  });
}

Plan plan_on_cpu(Elementwise op, Cpu cpu) {
  return Plan([op = std::move(op), cpu](std::byte*) { run_on_cpu(op, cpu); });
}

}  // namespace ht

// Brings the operands to as few dimensions as their strides allow, then hands tiles of the last
// two to the vector code.
#include <cstdlib>
#include <cstring>

#include "kernels/elementwise/elementwise.hpp"
#include "kernels/elementwise/elementwise_simd.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

constexpr int64_t kTileElements = 16384;
constexpr int kLast = HT_MAX_RANK - 1;

template <class Action>
void for_each_view(Elementwise& op, const Action& action) {
  for (View& input : op.inputs) action(input);
  action(op.output);
}

// Leaves every view with HT_MAX_RANK dimensions: those of size 1 first, then the others in the
// order of the output's memory, merged where all operands allow it.
void simplify(Elementwise& op) {
  for_each_view(op, [](View& view) {
    for (; view.rank < HT_MAX_RANK; ++view.rank) view.shape[view.rank] = 1;
  });
  const View& out = op.output;
  const auto key = [&](int dim) {
    return out.shape[dim] == 1 ? INT64_MAX : std::abs(out.strides[dim]);
  };
  const auto sort = [&] {
    for (int dim = 1; dim <= kLast; ++dim)
      for (int at = dim; at > 0 && key(at - 1) < key(at); --at)
        for_each_view(op, [at](View& view) { view = view.transposed(at - 1, at); });
  };
  sort();
  for (int outer = 0; outer < kLast; ++outer) {
    const int inner = outer + 1;
    bool merges = true;
    for_each_view(op, [&](const View& view) {
      merges = merges && view.strides[outer] == view.strides[inner] * view.shape[inner];
    });
    if (merges)
      for_each_view(op, [&](View& view) {
        view.shape[inner] *= view.shape[outer];
        view.shape[outer] = 1;
      });
  }
  sort();
}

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
  else
    copy_bits<uint64_t>(from, to, rows, cols);
}

}  // namespace

void run_on_cpu(Elementwise op, Cpu cpu) {
  if (op.output.elements() == 0) return;
  simplify(op);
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

}  // namespace ht

#include "kernels/simd/access.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

// `from` is contiguous down its columns, and `to` along its rows.
template <class Read, class Write>
[[gnu::flatten]] void transpose_block(Matrix from, Matrix to, int rows, int cols, Read read,
                                      Write write) {
  Vec block[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) block[i] = i < cols ? read.get(from, i, 0) : Vec{};
  transpose(block);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i)
    if (i < rows) write.put(to, i, 0, block[i]);
}

void copy_transposing(Matrix from, Matrix to, int64_t rows, int64_t cols, bool pads) {
  const Matrix columns = from.transposed();
  const bool plain = all_plain(columns, to);
  for (int64_t col = 0; col < cols; col += kLanes) {
    const int width = lanes_left(col, cols);
    const int written = pads ? kLanes : width;
    for (int64_t row = 0; row < rows; row += kLanes) {
      const int height = lanes_left(row, rows);
      if (plain && height == kLanes && written == kLanes)
        transpose_block(columns.from(col, row), to.from(row, col), kLanes, width, PlainAccess{},
                        PlainAccess{});
      else if (plain && kIsa == Isa::avx512)  // elsewhere, a masked store is slow
        transpose_block(columns.from(col, row), to.from(row, col), height, width,
                        FirstAccess{height}, FirstAccess{written});
      else
        transpose_block(columns.from(col, row), to.from(row, col), height, width, AnyAccess{height},
                        AnyAccess{written});
    }
  }
}

bool runs_down_columns(const Matrix& matrix, int64_t rows) {
  constexpr int64_t kFewestRowsWorthTransposing = 3;
  return matrix.row_stride == 1 && matrix.col_stride != 1 && rows >= kFewestRowsWorthTransposing;
}

void copy(Matrix from, Matrix to, int64_t rows, int64_t cols) {
  if (runs_down_columns(to, rows)) {
    from = from.transposed();
    to = to.transposed();
    std::swap(rows, cols);
  }
  if (runs_down_columns(from, rows)) {
    copy_transposing(from, to, rows, cols, false);
    return;
  }
  if (from.row_stride == cols * from.col_stride && to.row_stride == cols * to.col_stride) {
    cols *= rows;
    rows = 1;
  }
  for_each_vector(all_plain(from, to), rows, cols, [=](int64_t row, int64_t col, auto access) {
    access.put(to, row, col, access.get(from, row, col));
  });
}

void pack(Matrix from, float* to, int64_t to_stride, int64_t rows, int64_t cols) {
  if (runs_down_columns(from, rows)) {
    copy_transposing(from, Matrix::of_floats(to, to_stride), rows, cols, true);
    return;
  }
  for_each_vector(from.is_plain(), rows, cols, [=](int64_t row, int64_t col, auto access) {
    store(to + row * to_stride + col, access.get(from, row, col));
  });
}

template <bool kPastTheCache>
void finish(const float* sums, int64_t sums_stride, const float* bias, Matrix residual, Matrix to,
            int64_t rows, int64_t cols) {
  const auto write = [=](int64_t row, int64_t col, auto access) {
    Vec value = load(sums + row * sums_stride + col);
    if (bias != nullptr) value += load(bias + col);
    if (residual) value += access.get(residual, row, col);
    access.put(to, row, col, value);
  };
  if constexpr (!kPastTheCache) {
    for_each_vector(all_plain(residual, to), rows, cols, write);
  } else if (residual.is_plain() && residual.data != to.data && holds_whole_lines(to, cols)) {
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t col = 0; col < cols; col += kLanes) write(row, col, StreamingAccess{});
    end_streaming();
  } else {
    finish<false>(sums, sums_stride, bias, residual, to, rows, cols);
  }
}

}  // namespace

template <>
const TileKernels& simd_table_for<TileKernels, kIsa>() {
  static constexpr TileKernels kTable{copy, pack, finish<false>, finish<true>};
  return kTable;
}

}  // namespace ht

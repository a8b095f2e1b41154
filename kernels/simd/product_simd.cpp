// Tile     Up to 6 rows by 4 vectors or 8 by 3 on AVX-512, and 6 by 2 on AVX2: as many sums as
//          leave registers for one row of b and one broadcast element of a.
// Tails    Rows are dealt evenly among tiles, so that no tile has too few sums to hide the
//          latency of a multiply-add.
#include <array>
#include <utility>

#include "kernels/simd/product.hpp"
#include "kernels/simd/vec.hpp"

namespace ht {
namespace {

constexpr int kMaxVectors = kIsa == Isa::avx512 ? 4 : 2;
constexpr int kMaxRows = 8;  // each takes an address register

constexpr int rows_for(int vectors) {
  if (vectors < kMaxVectors) return kMaxRows;
  return kIsa == Isa::portable ? 5 : 6;
}

// Does `tiles` tiles, one below the other, from `row` and `col`.
template <int kRows, int kVectors>
void multiply_tiles(const Product& product, int64_t row, int64_t col, int64_t tiles) {
  const int64_t a_step = product.a_step;
  const int64_t b_step = product.b_step;
  for (; tiles > 0; --tiles, row += kRows) {
    const float* a[kRows];
    Vec sums[kRows][kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      a[i] =
          product.a + (product.a_rows ? product.a_rows[row + i] : (row + i) * product.a_row_stride);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = Vec{};
    }

    for (int64_t segment = 0; segment < product.segments; ++segment) {
      int64_t at = segment * product.a_segment;
      const float* b = product.b + segment * product.b_segment + col;
#pragma GCC unroll 2
      for (int64_t left = product.depth; left > 0; --left, at += a_step, b += b_step) {
        Vec columns[kVectors];
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) columns[j] = load(b + j * kLanes);
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          const Vec element = splat(a[i][at]);
#pragma GCC unroll 4
          for (int j = 0; j < kVectors; ++j) sums[i][j] = fma(element, columns[j], sums[i][j]);
        }
      }
    }

    const int64_t c_stride = product.c_stride;
    const bool accumulate = product.accumulate;
    float* c = product.c + row * c_stride + col;
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i, c += c_stride) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j)
        store(c + j * kLanes, accumulate ? load(c + j * kLanes) + sums[i][j] : sums[i][j]);
    }
  }
}

using TileKernel = void (*)(const Product&, int64_t, int64_t, int64_t);

// Entry (vectors - 1) * kMaxRows + rows - 1.
template <int... kIndex>
constexpr auto make_tile_kernels(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array<TileKernel, sizeof...(kIndex)>{
      multiply_tiles<std::min(kIndex % kMaxRows + 1, rows_for(kIndex / kMaxRows + 1)),
                     kIndex / kMaxRows + 1>...};
}
constexpr auto kTileKernels =
    make_tile_kernels(std::make_integer_sequence<int, kMaxVectors * kMaxRows>{});

void multiply(const Product& product) {
  const auto rows = static_cast<uint32_t>(product.rows);
  if (rows == 0) return;
  for (int64_t col = 0; col < product.cols; col += int64_t{kMaxVectors} * kLanes) {
    const int64_t vectors_left = (product.cols - col + kLanes - 1) / kLanes;
    const int vectors = vectors_left < kMaxVectors ? static_cast<int>(vectors_left) : kMaxVectors;
    const TileKernel* by_rows = &kTileKernels[static_cast<size_t>(vectors - 1) * kMaxRows];
    const uint32_t tiles = (rows - 1) / rows_for(vectors) + 1;
    const int64_t height = rows / tiles;
    const int64_t taller = rows % tiles;
    if (taller > 0) by_rows[height](product, 0, col, taller);
    by_rows[height - 1](product, taller * (height + 1), col, tiles - taller);
  }
}

}  // namespace

template <>
const ProductKernels& simd_table_for<ProductKernels, kIsa>() {
  static constexpr ProductKernels kTable{multiply, kLanes, int64_t{kMaxVectors} * kLanes};
  return kTable;
}

}  // namespace ht

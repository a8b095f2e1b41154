// Tile     Up to 6 rows by 4 vectors or 8 by 3 on AVX-512, and 6 by 2 on AVX2: as many sums as
//          leave registers for one row of b and one broadcast element of a.
// Tails    Rows are dealt evenly among tiles, so that no tile has too few sums to hide the
//          latency of a multiply-add.
// Memory   The caller's next operands are prefetched between the multiply-adds, so that packing
//          them need not wait for memory while the arithmetic stands still.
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

// About 24 cycles, in which the lines below come no faster than the caches can bring them.
constexpr int kStepsATurn = kIsa == Isa::avx512 ? 2 : 4;

// Each turn asks for up to two lines of an array, and one of a block.
struct Prefetcher {
  static constexpr int kFraction = 16;

  uintptr_t next;
  int64_t next_step;
  Lines lines;
  int64_t line = 0, line_step;  // with a fraction

  Prefetcher(const float* array, int64_t floats, Lines later, int64_t turns)
      : next(reinterpret_cast<uintptr_t>(array)),
        next_step(least((2 * floats + turns - 1) / turns, kLineBytes)),
        lines(later),
        line_step(least((later.count << kFraction) / turns, 1 << kFraction)) {}

  static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

  void turn() {
    if (next_step != 0) {
      prefetch(next);
      prefetch(next + next_step);
      next += 2 * next_step;
    }
    if (line_step != 0) {
      prefetch(lines.base + lines.offsets[line >> kFraction] * kLineBytes);
      line += line_step;
    }
  }
};

template <bool kPaired>
Vec add_products(Vec a, Vec b, Vec sum) {
#if defined(HT_SIMD_AVX512)
  // As assembly, so that this one instruction needs no build of its own.
  if constexpr (kPaired) asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
  return kPaired ? sum : add_product(sum, a, b);
}

// Does `tiles` tiles, one below the other, from `row` and `col`.
template <int kRows, int kVectors, bool kPaired>
void multiply_tiles(const Product& product, int64_t row, int64_t col, int64_t tiles,
                    Prefetcher& shared) {
  Prefetcher ahead = shared;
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
      const auto step = [&]() __attribute__((always_inline)) {
        Vec columns[kVectors];
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) columns[j] = load(b + j * kLanes);
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          const Vec element = splat(a[i][at]);
#pragma GCC unroll 4
          for (int j = 0; j < kVectors; ++j)
            sums[i][j] = add_products<kPaired>(element, columns[j], sums[i][j]);
        }
        at += a_step, b += b_step;
        // Or the compiler gives each step its own index, mixes the steps, and runs out of
        // registers.
        asm volatile("" : "+r"(at), "+r"(b) : : "memory");
      };
      int64_t left = product.depth;
      for (; left >= kStepsATurn; left -= kStepsATurn) {
        ahead.turn();
#pragma GCC unroll 4
        for (int each = 0; each < kStepsATurn; ++each) step();
      }
#pragma GCC unroll 1
      for (; left > 0; --left) step();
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
  shared.next = ahead.next, shared.line = ahead.line;
}

using TileKernel = void (*)(const Product&, int64_t, int64_t, int64_t, Prefetcher&);

// Entry (vectors - 1) * kMaxRows + rows - 1.
template <bool kPaired, int... kIndex>
constexpr auto make_tile_kernels(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array<TileKernel, sizeof...(kIndex)>{
      multiply_tiles<std::min(kIndex % kMaxRows + 1, rows_for(kIndex / kMaxRows + 1)),
                     kIndex / kMaxRows + 1, kPaired>...};
}
constexpr std::make_integer_sequence<int, kMaxVectors * kMaxRows> kTileShapes;
// By whether they are paired, which only AVX-512 can be.
constexpr std::array kTileKernels{make_tile_kernels<false>(kTileShapes),
                                  make_tile_kernels<kIsa == Isa::avx512>(kTileShapes)};

int vectors_from(const Product& product, int64_t col) {
  const int64_t left = (product.cols - col + kLanes - 1) / kLanes;
  return left < kMaxVectors ? static_cast<int>(left) : kMaxVectors;
}

void multiply_rows(const Product& product, int64_t first, uint32_t rows, int64_t next_floats,
                   Lines later) {
  constexpr int64_t kPanel = int64_t{kMaxVectors} * kLanes;
  const auto tiles_for = [rows](int vectors) { return (rows - 1) / rows_for(vectors) + 1; };
  // No later panel has more tiles than the first, so the lines cannot run out.
  const int64_t turns = (product.cols + kPanel - 1) / kPanel * tiles_for(vectors_from(product, 0)) *
                        product.segments * (product.depth / kStepsATurn);
  Prefetcher ahead(product.next, next_floats, later, turns > 0 ? turns : 1);
  for (int64_t col = 0; col < product.cols; col += kPanel) {
    const int vectors = vectors_from(product, col);
    const TileKernel* by_rows =
        &kTileKernels[product.paired ? 1 : 0][static_cast<size_t>(vectors - 1) * kMaxRows];
    const uint32_t tiles = tiles_for(vectors);
    const int64_t height = rows / tiles;
    const int64_t taller = rows % tiles;
    if (taller > 0) by_rows[height](product, first, col, taller, ahead);
    by_rows[height - 1](product, first + taller * (height + 1), col, tiles - taller, ahead);
  }
}

void multiply(const Product& product) {
  constexpr int64_t kWholeTiles = 24;  // rows, of either height
  if (product.rows == 0 || product.cols == 0) return;
  const int64_t first_lines = product.later.count, lines = first_lines + product.after_that.count;
  const int64_t parts = product.rows / kWholeTiles;
  if (first_lines == 0 || first_lines == lines || parts < 2)
    return multiply_rows(product, 0, product.rows, product.next_floats,
                         first_lines > 0 ? product.later : product.after_that);
  const int64_t upper = (1 + (parts - 1) * first_lines / lines) * kWholeTiles;
  multiply_rows(product, 0, upper, 0, product.later);
  multiply_rows(product, upper, product.rows - upper, product.next_floats, product.after_that);
}

void pair_columns(float* data, int64_t stride, int64_t rows, int64_t cols) {
  using Neighbours = uint64_t __attribute__((vector_size(sizeof(Vec))));
  using Pairs = uint32_t __attribute__((vector_size(sizeof(Vec) / 2)));
  for (float* row = data; rows > 0; --rows, row += stride) {
    for (int64_t col = 0; col < cols; col += kLanes) {
      const auto both = bits_as<Neighbours>(load(row + col));
      const Pairs pairs = __builtin_convertvector(both >> 16 | both >> 32, Pairs);
      std::memcpy(row + col / 2, &pairs, sizeof pairs);
    }
  }
}

void pair_rows(float* data, int64_t stride, int64_t rows) {
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t col = 0; col < stride; col += kLanes) {
      const Vec first = load(data + row * stride + col);
      const Vec second = row + 1 < rows ? load(data + (row + 1) * stride + col) : Vec{};
      store(data + row / 2 * stride + col,
            bits_as<Vec>(bits_as<Bits>(first) >> 16 | bits_as<Bits>(second)));
    }
  }
}

}  // namespace

template <>
const ProductKernels& simd_table_for<ProductKernels, kIsa>() {
  static constexpr ProductKernels kTable{multiply, pair_columns, pair_rows, kLanes,
                                         int64_t{kMaxVectors} * kLanes};
  return kTable;
}

}  // namespace ht

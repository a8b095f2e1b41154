// A warp's matrix products over tiles in shared memory.
//
// An accumulator float[M][N][4] is a matrix of 16M rows and 8N columns, laid out as mma leaves it.
// T says how products are made. Plain float keeps that layout but uses no tensor core, so one
// kernel serves every dtype.
#pragma once

#include "kernels/cuda/tile.cuh"

namespace ht::cuda {

// Calls visit(value, m, half, column) for each value that this lane holds of an accumulator. The
// value's row is 16m + 8 * half + lane / 4, and its column is `column` + 2 * (lane % 4).
template <int M, int N, class Visit>
HT_DEVICE void for_each_value(float (&c)[M][N][4], Visit visit) {
#pragma unroll
  for (int n = 0; n < N; ++n)
#pragma unroll
    for (int m = 0; m < M; ++m)
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(c[m][n][i], m, i / 2, 8 * n + i % 2);
}

// Calls visit(m, half) for each row that this lane holds part of.
template <int M, class Visit>
HT_DEVICE void for_each_row(Visit visit) {
#pragma unroll
  for (int i = 0; i < 2 * M; ++i) visit(i / 2, i % 2);
}

// One running fp32 sum of like terms loses more than an fp32 result may. So every kShortSum terms,
// it is moved to a second.
constexpr int kShortSum = 256;

template <int M, int N>
HT_DEVICE void move_sums(float (&from)[M][N][4], float (&to)[M][N][4]) {
  for_each_value(from, [&](float& x, int m, int h, int column) {
    to[m][column / 8][2 * h + column % 2] += x;
    x = 0;
  });
}

HT_DEVICE int row_in_warp(int m, int half) { return 16 * m + 8 * half + lane_id() / 4; }

// A warp's 16M rows of a tile as A operands, read once into registers or again at each use.
template <class Layout, int M, bool kInRegisters = false>
struct WarpRows {
  Layout tile;
  uint32_t rows;
  uint32_t held[kInRegisters ? M : 1][Layout::kChunks * 2];

  HT_DEVICE WarpRows(const Layout& layout, uint32_t first_row) : tile(layout), rows(first_row) {
    if constexpr (kInRegisters) {
#pragma unroll
      for (int m = 0; m < M; ++m)
#pragma unroll
        for (int chunk = 0; chunk < Layout::kChunks; chunk += 2)
          load(held[m] + 2 * chunk, m, chunk);
    }
  }

  HT_DEVICE void load(uint32_t* a, int m, int chunk) const {
    const uint32_t address = rows + Layout::moved(tile.down_first, 16 * m, chunk);
    chunk + 1 < Layout::kChunks ? load_matrices4(a, address) : load_matrices2(a, address);
  }

  HT_DEVICE const uint32_t* operand(uint32_t* scratch, int m, int chunk) const {
    if constexpr (kInRegisters) return held[m] + 2 * chunk;
    load(scratch, m, chunk);
    return scratch;
  }
};

template <class Layout, int M, int N>
HT_DEVICE void add_float_dot_products(float (&c)[M][N][4], uint32_t a_rows, uint32_t b_rows) {
#pragma unroll 1
  for (int chunk = 0; chunk < Layout::kChunks; ++chunk) {
    float a[M][2][4];
    const uint32_t a_lane = a_rows + Layout::offset(lane_id() / 4, chunk);
    for_each_row<M>(
        [&](int m, int h) { load_shared16(a[m][h], a_lane + (16 * m + 8 * h) * Layout::kPitch); });
#pragma unroll
    for (int column = 0; column < 2 * N; ++column) {
      const int n = column / 2, j = column % 2;
      float b[4];
      load_shared16(b,
                    b_rows + Layout::offset(lane_id() % 4 * 2 + j, chunk) + 8 * n * Layout::kPitch);
#pragma unroll
      for (int k = 0; k < 4; ++k)
        for_each_row<M>(
            [&](int m, int h) { c[m][n][2 * h + j] = fmaf(a[m][h][k], b[k], c[m][n][2 * h + j]); });
    }
  }
}

// c[16M x 8N] += a * transpose(the 8N tile rows at `rows`).
template <class T, class Layout, int M, int N, bool kInRegisters>
HT_DEVICE void add_dot_products(float (&c)[M][N][4], const WarpRows<Layout, M, kInRegisters>& a,
                                uint32_t rows) {
  if constexpr (std::is_same_v<T, float>) {
    add_float_dot_products<Layout>(c, a.rows, rows);
  } else {
#pragma unroll
    for (int chunk = 0; chunk < Layout::kChunks; chunk += 2) {
      uint32_t scratch[M][4], b[4];
      const uint32_t* left[M];
#pragma unroll
      for (int m = 0; m < M; ++m) left[m] = a.operand(scratch[m], m, chunk);
#pragma unroll
      for (int n = 0; n < N; n += 2) {
        const bool whole = chunk + 1 < Layout::kChunks;
        whole ? load_matrices4(b, rows + Layout::moved(a.tile.across_first, 8 * n, chunk))
              : load_matrices2(b, rows + Layout::moved(a.tile.down_first, 8 * n, chunk));
#pragma unroll
        for (int m = 0; m < M; ++m)
#pragma unroll
          for (int i = 0; i < 2; ++i)
            whole ? mma<T>(c[m][n + i], left[m], b + 2 * i)
                  : mma_shallow<T>(c[m][n + i], left[m], b[i]);
      }
    }
  }
}

// c[16M x 8N] += weights[16M x 16] * (the 16 tile rows at `rows`, from chunk `first_chunk` on).
template <class T, class Layout, int M, int N>
HT_DEVICE void add_weighted_rows(const Layout& tile, float (&c)[M][N][4],
                                 const uint32_t (&weights)[M][4], uint32_t rows,
                                 int first_chunk = 0) {
  const uint32_t lane_offset = Layout::moved(tile.down_first, 0, first_chunk);
#pragma unroll
  for (int n = 0; n < N; n += 2) {
    uint32_t b[4];
    const uint32_t address = rows + Layout::moved(lane_offset, 0, n);
    n + 1 < N ? load_matrices4_transposed(b, address) : load_matrices2_transposed(b, address);
#pragma unroll
    for (int m = 0; m < M; ++m) {
      mma<T>(c[m][n], weights[m], b);
      if (n + 1 < N) mma<T>(c[m][n + 1], weights[m], b + 2);
    }
  }
}

// Rounds columns 8n to 8n + 15 of an accumulator into A operands: the layouts agree lane by lane.
template <class T, int M, int N>
HT_DEVICE void round_to_operands(uint32_t (&a)[M][4], const float (&c)[M][N][4], int n) {
#pragma unroll
  for (int m = 0; m < M; ++m)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[m][i] = round_pair<T>(c[m][n + i / 2][i % 2 * 2], c[m][n + i / 2][i % 2 * 2 + 1]);
}

// c[16M x 8N] += weights[16M x 8K] * (the 8K tile rows at `rows`).
template <class T, class Layout, int M, int N, int K>
HT_DEVICE void add_product(const Layout& tile, float (&c)[M][N][4], const float (&weights)[M][K][4],
                           uint32_t rows) {
  if constexpr (kIsHalf<T>) {
#pragma unroll
    for (int k = 0; k < K; k += 2) {
      uint32_t rounded[M][4];
      round_to_operands<T>(rounded, weights, k);
      add_weighted_rows<T>(tile, c, rounded, rows + 8 * k * Layout::kPitch);
    }
  } else {
    // Each lane of a row lends its weights in turn.
#pragma unroll 1
    for (int lender = 0; lender < 4; ++lender)
#pragma unroll
      for (int column = 0; column < 2 * K; ++column) {
        const int k = column / 2, j = column % 2;
        float weight[M][2];
        for_each_row<M>([&](int m, int h) {
          weight[m][h] = __shfl_sync(kWholeWarp, weights[m][k][2 * h + j], lender, 4);
        });
        const uint32_t lane_offset =
            Layout::offset(2 * lender + j, lane_id() % 4 / 2) + lane_id() % 2 * 8;
#pragma unroll
        for (int n = 0; n < N; ++n) {
          const float2 pair = load_shared8(rows + Layout::moved(lane_offset, 8 * k, 2 * n));
          for_each_row<M>([&](int m, int h) {
            c[m][n][2 * h] = fmaf(weight[m][h], pair.x, c[m][n][2 * h]);
            c[m][n][2 * h + 1] = fmaf(weight[m][h], pair.y, c[m][n][2 * h + 1]);
          });
        }
      }
  }
}

// Writes scale * c from where it lies, two values a lane. kWhole promises that `to` is as wide as
// c.
template <class T, bool kWhole = false, int M, int N>
HT_DEVICE void store_pairs(const Rows& to, const float (&c)[M][N][4], float scale) {
  constexpr int kChunksEach = sizeof(T) / 2;  // for 8 columns
  std::byte* row = to.first + row_in_warp(0, 0) * to.step + lane_id() % 4 * 2 * sizeof(T);
  for_each_row<M>([&](int m, int h) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (row_in_warp(m, h) >= to.count || (!kWhole && n * kChunksEach >= to.chunks)) continue;
      const float2 pair{scale * c[m][n][2 * h], scale * c[m][n][2 * h + 1]};
      if constexpr (kIsHalf<T>)
        *reinterpret_cast<uint32_t*>(row + 16 * n) = round_pair<T>(pair.x, pair.y);
      else
        *reinterpret_cast<float2*>(row + 32 * n) = pair;
    }
    row += 8 * to.step;
  });
}

// Rounds a warp's accumulator to half precision and writes it 16 bytes a lane, by way of 16M tile
// rows at `staging` that no other warp is using.
template <class T, class Layout, int M, int N>
HT_DEVICE void store_rows(const Rows& to, const float (&c)[M][N][4], uint32_t staging) {
  const uint32_t lane_offset = Layout::offset(lane_id() / 4, 0) + lane_id() % 4 * 4;
#pragma unroll
  for (int row = 0; row < 16 * M; row += 8)
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const float* pair = c[row / 16][n] + row / 8 % 2 * 2;
      store_shared4(staging + Layout::moved(lane_offset, row, n), round_pair<T>(pair[0], pair[1]));
    }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 16 * M * N; i += 32) {
    const int row = (i + lane_id()) / N, chunk = (i + lane_id()) % N;
    if (row >= min(to.count, 16 * M) || chunk >= to.chunks) continue;
    float bits[4];
    load_shared16(bits, staging + Layout::offset(row, chunk));
    *reinterpret_cast<float4*>(to.first + row * to.step + chunk * 16) = {bits[0], bits[1], bits[2],
                                                                         bits[3]};
  }
}

}  // namespace ht::cuda

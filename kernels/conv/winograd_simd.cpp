// With d a 6x6 input tile, g a 3x3 kernel and * the elementwise product:
//
//   y  = A' [(G g G') * (B' d B)] A
//   dg = G' [(A dy A') * (B' d B)] G
//
// The matrices interpolate at 0, +-a, +-b and infinity. The textbook takes a = 1 and b = 2; values
// either side of 1 keep the matrices' entries closer in size, which cuts the rounding error to
// under half at the same cost.
#include "kernels/conv/winograd_simd.hpp"

#include "kernels/simd/access.hpp"

namespace ht {
namespace {

constexpr float kA = 0.625F;
constexpr float kB = 1.5F;
constexpr float kA2 = kA * kA;
constexpr float kB2 = kB * kB;
// G's rows are divided by the product of their point's distances to the others.
constexpr float kScale0 = 1 / (kA2 * kB2);
constexpr float kScaleA = 1 / (2 * kA2 * (kA2 - kB2));
constexpr float kScaleB = 1 / (2 * kB2 * (kB2 - kA2));

// Each struct multiplies a column by one matrix.

struct InputPass {  // B'
  static constexpr int kIn = 6, kOut = 6;
  static void apply(const Vec* d, Vec* out) {
    const Vec even_a = fma(-kB2, d[2], d[4]);
    const Vec odd_a = fma(-kB2, d[1], d[3]);
    const Vec even_b = fma(-kA2, d[2], d[4]);
    const Vec odd_b = fma(-kA2, d[1], d[3]);
    out[0] = fma(kA2 * kB2, d[0], fma(-(kA2 + kB2), d[2], d[4]));
    out[1] = fma(kA, odd_a, even_a);
    out[2] = fma(-kA, odd_a, even_a);
    out[3] = fma(kB, odd_b, even_b);
    out[4] = fma(-kB, odd_b, even_b);
    out[5] = fma(kA2 * kB2, d[1], fma(-(kA2 + kB2), d[3], d[5]));
  }
};

struct OutputPass {  // A'
  static constexpr int kIn = 6, kOut = 4;
  static void apply(const Vec* m, Vec* out) {
    const Vec even_a = m[1] + m[2];
    const Vec odd_a = m[1] - m[2];
    const Vec even_b = m[3] + m[4];
    const Vec odd_b = m[3] - m[4];
    out[0] = m[0] + even_a + even_b;
    out[1] = fma(kA, odd_a, odd_b * kB);
    out[2] = fma(kA2, even_a, even_b * kB2);
    out[3] = fma(kA2 * kA, odd_a, fma(kB2 * kB, odd_b, m[5]));
  }
};

struct OutputGradientPass {  // A
  static constexpr int kIn = 4, kOut = 6;
  static void apply(const Vec* y, Vec* out) {
    const Vec even_a = fma(kA2, y[2], y[0]);
    const Vec odd_a = fma(kA2, y[3], y[1]);
    const Vec even_b = fma(kB2, y[2], y[0]);
    const Vec odd_b = fma(kB2, y[3], y[1]);
    out[0] = y[0];
    out[1] = fma(kA, odd_a, even_a);
    out[2] = fma(-kA, odd_a, even_a);
    out[3] = fma(kB, odd_b, even_b);
    out[4] = fma(-kB, odd_b, even_b);
    out[5] = y[3];
  }
};

struct WeightPass {  // G
  static constexpr int kIn = 3, kOut = 6;
  static void apply(const Vec* g, Vec* out) {
    const Vec even_a = fma(kA2, g[2], g[0]) * kScaleA;
    const Vec even_b = fma(kB2, g[2], g[0]) * kScaleB;
    out[0] = g[0] * kScale0;
    out[1] = fma(kA * kScaleA, g[1], even_a);
    out[2] = fma(-kA * kScaleA, g[1], even_a);
    out[3] = fma(kB * kScaleB, g[1], even_b);
    out[4] = fma(-kB * kScaleB, g[1], even_b);
    out[5] = g[2];
  }
};

struct WeightGradientPass {  // G'
  static constexpr int kIn = 6, kOut = 3;
  static void apply(const Vec* u, Vec* out) {
    const Vec even_a = (u[1] + u[2]) * kScaleA;
    const Vec even_b = (u[3] + u[4]) * kScaleB;
    out[0] = fma(kScale0, u[0], even_a + even_b);
    out[1] = fma(kA * kScaleA, u[1] - u[2], (u[3] - u[4]) * (kB * kScaleB));
    out[2] = fma(kA2, even_a, fma(kB2, even_b, u[5]));
  }
};

// Applies the pass down the columns of read(i, j), then along the rows, into write(i, j, value).
template <class Pass, class Read, class Write>
[[gnu::always_inline]] inline void transform(const Read& read, const Write& write) {
  Vec half_done[Pass::kOut][Pass::kIn];
  Vec in[Pass::kIn];
  Vec out[Pass::kOut];
#pragma GCC unroll 6
  for (int j = 0; j < Pass::kIn; ++j) {
#pragma GCC unroll 6
    for (int i = 0; i < Pass::kIn; ++i) in[i] = read(i, j);
    Pass::apply(in, out);
#pragma GCC unroll 6
    for (int i = 0; i < Pass::kOut; ++i) half_done[i][j] = out[i];
  }
#pragma GCC unroll 6
  for (int i = 0; i < Pass::kOut; ++i) {
    Pass::apply(half_done[i], out);
#pragma GCC unroll 6
    for (int j = 0; j < Pass::kOut; ++j) write(i, j, out[j]);
  }
}

auto reader(const float* data, int64_t stride, int side) {
  return [=](int i, int j) { return load(data + (i * side + j) * stride); };
}

auto writer(float* data, int64_t stride, int side) {
  return [=](int i, int j, Vec value) { store(data + (i * side + j) * stride, value); };
}

// Bit i * 8 + j says whether the image has the tile's pixel (i, j).
uint64_t pixels_inside(const ImageTile& tile, int side) {
  uint64_t row = 0;
  uint64_t all = 0;
  for (int j = 0; j < side; ++j)
    if (tile.w + j >= 0 && tile.w + j < tile.image.width) row |= uint64_t{1} << j;
  for (int i = 0; i < side; ++i)
    if (tile.h + i >= 0 && tile.h + i < tile.image.height) all |= row << i * 8;
  return all;
}

bool has_pixel(uint64_t inside, int i, int j) { return (inside >> (i * 8 + j) & 1) != 0; }

template <class Pass>
[[gnu::flatten]] void from_image(const ImageTile& tile, Points to) {
  const Image image = tile.image;
  const uint64_t inside = pixels_inside(tile, Pass::kIn);
  for_each_vector(image.top_row.is_plain(), tile.channels, [&](int64_t c, auto access) {
    const int64_t corner = image.offset(tile.h, tile.w, c);
    transform<Pass>(
        [&](int i, int j) {
          return has_pixel(inside, i, j) ? access.get(image.top_row, corner + image.offset(i, j, 0))
                                         : Vec{};
        },
        writer(to.data + c, to.stride, 6));
  });
}

[[gnu::flatten]] void to_output(Points from, const float* bias, const Image& residual_image,
                                const ImageTile& y) {
  const Image image = y.image;
  const Image residual = residual_image;
  const uint64_t inside = pixels_inside(y, OutputPass::kOut);
  const bool plain = all_plain(image.top_row, residual.top_row);
  for_each_vector(plain, y.channels, [&](int64_t c, auto access) {
    const Vec offset = bias != nullptr ? load(bias + c) : Vec{};
    const int64_t corner = image.offset(y.h, y.w, c);
    const int64_t residual_corner = residual.offset(y.h, y.w, c);
    transform<OutputPass>(reader(from.data + c, from.stride, 6), [&](int i, int j, Vec value) {
      if (!has_pixel(inside, i, j)) return;
      value += offset;
      if (residual.top_row)
        value += access.get(residual.top_row, residual_corner + residual.offset(i, j, 0));
      access.put(image.top_row, corner + image.offset(i, j, 0), value);
    });
  });
}

// The compiler drops what only the other rows need.
template <int kRow>
[[gnu::flatten]] void row_from_weights(const float* taps, int64_t tap_stride, Points to,
                                       int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes)
    transform<WeightPass>(reader(taps + at, tap_stride, 3), [&](int i, int j, Vec value) {
      if (i == kRow) store(to.data + j * to.stride + at, value);
    });
}

void from_weights(const float* taps, int64_t tap_stride, int row, Points to, int64_t count) {
  constexpr decltype(&row_from_weights<0>) kByRow[] = {row_from_weights<0>, row_from_weights<1>,
                                                       row_from_weights<2>, row_from_weights<3>,
                                                       row_from_weights<4>, row_from_weights<5>};
  kByRow[row](taps, tap_stride, to, count);
}

[[gnu::flatten]] void to_weight_gradient(Points from, float* taps, int64_t tap_stride,
                                         int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes)
    transform<WeightGradientPass>(reader(from.data + i, from.stride, 6),
                                  writer(taps + i, tap_stride, 3));
}

}  // namespace

template <>
const WinogradKernels& simd_table_for<WinogradKernels, kIsa>() {
  static constexpr WinogradKernels kTable{from_image<InputPass>, from_image<OutputGradientPass>,
                                          to_output, from_weights, to_weight_gradient};
  return kTable;
}

}  // namespace ht

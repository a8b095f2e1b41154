// A strip of 8 pixels is held in registers, for one vector of channels after another. Where the
// windows overlap, as they do at stride 1, a row of inputs is loaded once for all its taps.
#include "kernels/conv/depthwise_simd.hpp"

#include "kernels/simd/access.hpp"

namespace ht {
namespace {

constexpr int kStrip = 8;

// Calls body(tap, inputs) for each tap in order, with the strip's inputs under it; those outside
// are zero. kWidth is the window's width at stride 1, or 0 for any window.
template <int kWidth, class Access, class Body>
[[gnu::always_inline]] inline void for_each_tap(const DepthwiseRow& row, int64_t first, int64_t c,
                                                Access access, const Body& body) {
  const int64_t left = row.left + first * row.stride;
  for (int64_t r = 0; r < row.taps_h; ++r) {
    const int64_t h = row.top + r;
    if (h < 0 || h >= row.x.height) continue;
    const int64_t start = row.x.offset(h, left, c);
    const auto input = [&](int64_t column) {
      const bool is_inside =
          static_cast<uint64_t>(left + column) < static_cast<uint64_t>(row.x.width);
      return is_inside ? access.get(row.x.top_row, start + column * row.x.top_row.row_stride)
                       : Vec{};
    };
    Vec inputs[kStrip + kWidth];
    if constexpr (kWidth > 0) {
#pragma GCC unroll 16
      for (int i = 0; i < kStrip + kWidth - 1; ++i) inputs[i] = input(i);
#pragma GCC unroll 8
      for (int s = 0; s < kWidth; ++s) body(r * kWidth + s, inputs + s);
    } else {
      for (int64_t s = 0; s < row.taps_w; ++s) {
#pragma GCC unroll 8
        for (int i = 0; i < kStrip; ++i) inputs[i] = input(i * row.stride + s);
        body(r * row.taps_w + s, inputs);
      }
    }
  }
}

// Calls body(width, first pixel, pixels, channel, access). Only whole strips of plain fp32 are
// worth a loop for each width.
template <class Body>
[[gnu::always_inline]] inline void for_each_strip(const DepthwiseRow& row, bool plain,
                                                  const Body& body) {
  const int64_t width = row.stride == 1 ? row.taps_w : 0;
  for (int64_t first = 0; first < row.pixels; first += kStrip) {
    const int64_t count = row.pixels - first;
    int64_t c = 0;
    const auto whole_strip = [&](auto known) __attribute__((always_inline)) {
      for (; c + kLanes <= row.channels; c += kLanes) body(known, first, kStrip, c, PlainAccess{});
      if (c < row.channels) body(known, first, kStrip, c, FirstAccess{lanes_left(c, row.channels)});
      c = row.channels;
    };
    if (plain && count >= kStrip && width == 3) whole_strip(std::integral_constant<int, 3>{});
    if (plain && count >= kStrip && width == 5) whole_strip(std::integral_constant<int, 5>{});
    for_each_vector(plain, row.channels - c, [&](int64_t more, auto access) {
      body(std::integral_constant<int, 0>{}, first, count, c + more, access);
    });
  }
}

[[gnu::flatten]] void correlate(const DepthwiseRow& given, const float* weights, const float* bias,
                                Matrix residual, Matrix y) {
  const DepthwiseRow row = given;
  ReadAhead next_inputs(row.x.top_row,
                        row.x.offset(row.top + row.taps_h, row.left + row.taps_w / 2, 0),
                        row.channels);
  ReadAhead next_outputs(y, row.y_line_stride, row.channels);
  for_each_strip(row, all_plain(row.x.top_row, residual, y),
                 [&](auto width, int64_t first, int64_t count, int64_t c, auto access) {
                   if (width() > 0) next_inputs.fetch(kStrip), next_outputs.fetch(kStrip);
                   Vec sums[kStrip] = {};
                   for_each_tap<width()>(
                       row, first, c, access, [&](int64_t tap, const Vec* inputs) {
                         const Vec weight = load(weights + tap * row.tap_stride + c);
#pragma GCC unroll 8
                         for (int i = 0; i < kStrip; ++i) sums[i] = fma(inputs[i], weight, sums[i]);
                       });
#pragma GCC unroll 8
                   for (int i = 0; i < kStrip; ++i) {
                     if (i >= count) break;
                     if (bias != nullptr) sums[i] += load(bias + c);
                     if (residual) sums[i] += access.get(residual, first + i, c);
                     access.put(y, first + i, c, sums[i]);
                   }
                 });
}

[[gnu::flatten]] void add_weight_gradient(const DepthwiseRow& given, Matrix dy, float* sums) {
  const DepthwiseRow row = given;
  ReadAhead next_inputs(row.x.top_row,
                        row.x.offset(row.top + row.taps_h, row.left + row.taps_w / 2, 0),
                        row.channels);
  ReadAhead next_outputs(dy, row.y_line_stride, row.channels);
  for_each_strip(row, all_plain(row.x.top_row, dy),
                 [&](auto width, int64_t first, int64_t count, int64_t c, auto access) {
                   if (width() > 0) next_inputs.fetch(kStrip), next_outputs.fetch(kStrip);
                   Vec gradients[kStrip];
#pragma GCC unroll 8
                   for (int i = 0; i < kStrip; ++i)
                     gradients[i] = i < count ? access.get(dy, first + i, c) : Vec{};
                   for_each_tap<width()>(row, first, c, access,
                                         [&](int64_t tap, const Vec* inputs) {
                                           Vec sum{};
#pragma GCC unroll 8
                                           for (int i = 0; i < kStrip; ++i)
                                             if (i < count) sum = fma(inputs[i], gradients[i], sum);
                                           float* total = sums + tap * row.tap_stride + c;
                                           store(total, load(total) + sum);
                                         });
                 });
}

}  // namespace

template <>
const DepthwiseKernels& simd_table_for<DepthwiseKernels, kIsa>() {
  static constexpr DepthwiseKernels kTable{correlate, add_weight_gradient};
  return kTable;
}

}  // namespace ht

// A strip of pixels is held in registers, for one vector of channels after another. Where the
// windows overlap, as they do at stride 1, an input is loaded once for all its taps in a row.
#include "kernels/conv/depthwise_simd.hpp"

#include "kernels/simd/vec.hpp"

namespace ht {
namespace {

constexpr int kStrip = kDepthwiseStrip;
constexpr int64_t kPitch = kDepthwisePitch;

// Asks for some lines evenly, over a number of turns.
class Fetcher {
 public:
  Fetcher(Lines lines, int64_t turns) : lines_(lines), share_(divide_up(lines.count, turns)) {}

  void turn() {
    const int64_t end = done_ + share_ < lines_.count ? done_ + share_ : lines_.count;
#pragma GCC unroll 1
    for (; done_ < end; ++done_) prefetch(lines_.base + lines_.offsets[done_] * kLineBytes);
  }

 private:
  Lines lines_;
  int64_t share_, done_ = 0;
};

// Calls body(width, first pixel, pixels, channel). `width` is that of a window which slides by one
// pixel along a whole strip, or else 0.
template <class Body>
[[gnu::always_inline]] inline void for_each_strip(const DepthwiseRow& row, const Body& body) {
  const int64_t turns = divide_up(row.pixels, kStrip) * divide_up(row.channels, kLanes);
  Fetcher next_x(row.next_x, turns), next_dy(row.next_dy, turns);
  for (int64_t first = 0; first < row.pixels; first += kStrip) {
    const auto strip = [&](auto width, int64_t count) __attribute__((always_inline)) {
      for (int64_t c = 0; c < row.channels; c += kLanes) {
        next_x.turn(), next_dy.turn();
        body(width, first, count, c);
      }
    };
    const bool slides = row.stride == 1 && first + kStrip <= row.pixels;
    if (slides && row.taps_w == 3)
      strip(std::integral_constant<int, 3>{}, kStrip);
    else if (slides && row.taps_w == 5)
      strip(std::integral_constant<int, 5>{}, kStrip);
    else
      strip(std::integral_constant<int, 0>{}, row.pixels - first);
  }
}

// Calls body(first tap, first input) for each of the window's rows. Without a width, each tap is
// a row.
template <int kWidth, class Body>
[[gnu::always_inline]] inline void for_each_window_row(const DepthwiseRow& row, int64_t first,
                                                       int64_t c, const Body& body) {
  for (int64_t r = 0, held = row.top; r < row.taps_h; ++r) {
    const float* inputs = row.ring + held * row.ring_row_floats + first * row.stride * kPitch + c;
    for (int64_t s = 0; s < (kWidth > 0 ? 1 : row.taps_w); ++s)
      body((r * row.taps_w + s) * kPitch + c, inputs + s * kPitch);
    if (++held == row.taps_h) held = 0;
  }
}

// Calls body(pixel, tap, input) for a strip under kTaps taps, with both of those in order.
template <int kTaps, class Body>
[[gnu::always_inline]] inline void for_each_product(const float* inputs, int64_t stride,
                                                    const Body& body) {
#pragma GCC unroll 16
  for (int column = 0; column < kStrip + kTaps - 1; ++column) {
    const Vec input = load(inputs + column * (kTaps > 1 ? 1 : stride) * kPitch);
    // The next channels' line. A narrower window has no loads to spare for this.
    if (kTaps >= 5) __builtin_prefetch(inputs + column * kPitch + kMaxLanes);
#pragma GCC unroll 8
    for (int s = 0; s < kTaps; ++s)
      if (column >= s && column - s < kStrip) body(column - s, s, input);
  }
}

[[gnu::flatten]] void correlate(const DepthwiseRow& given, const float* weights, float* y) {
  const DepthwiseRow row = given;
  for_each_strip(row, [&](auto width, int64_t first, int64_t /*count*/, int64_t c) {
    constexpr int kTaps = std::max(width(), 1);
    Vec sums[kStrip] = {};
    for_each_window_row<width()>(row, first, c, [&](int64_t tap, const float* inputs) {
      Vec taps[kTaps];
#pragma GCC unroll 8
      for (int s = 0; s < kTaps; ++s) taps[s] = load(weights + tap + s * kPitch);
      for_each_product<kTaps>(inputs, row.stride, [&](int i, int s, Vec input) {
        sums[i] = add_product(sums[i], input, taps[s]);
      });
    });
#pragma GCC unroll 8
    for (int i = 0; i < kStrip; ++i) store(y + (first + i) * kPitch + c, sums[i]);
  });
}

[[gnu::flatten]] void add_weight_gradient(const DepthwiseRow& given, const float* dy, float* sums) {
  const DepthwiseRow row = given;
  for_each_strip(row, [&](auto width, int64_t first, int64_t count, int64_t c) {
    constexpr int kTaps = std::max(width(), 1);
    Vec gradients[kStrip];
#pragma GCC unroll 8
    for (int i = 0; i < kStrip; ++i) gradients[i] = load(dy + (first + i) * kPitch + c);
    for_each_window_row<width()>(row, first, c, [&](int64_t tap, const float* inputs) {
      Vec taps[kTaps] = {};
      for_each_product<kTaps>(inputs, row.stride, [&](int i, int s, Vec input) {
        if (i < count) taps[s] = add_product(taps[s], input, gradients[i]);
      });
#pragma GCC unroll 8
      for (int s = 0; s < kTaps; ++s) {
        float* total = sums + tap + s * kPitch;
        store(total, load(total) + taps[s]);
      }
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

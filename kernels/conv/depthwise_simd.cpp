#include "kernels/conv/depthwise_simd.hpp"

#include "kernels/simd/access.hpp"

namespace ht {
namespace {

// Calls body(tap, h, w, first, end) for each tap, with the pixels from first up to end for which
// it lies inside the image; w is where pixel 0 has it.
template <class Body>
void for_each_tap(const DepthwiseRow& row, const Body& body) {
  for (int64_t r = 0; r < row.taps_h; ++r) {
    const int64_t h = row.top + r;
    if (h < 0 || h >= row.x.height) continue;
    for (int64_t s = 0; s < row.taps_w; ++s) {
      const int64_t w = row.left + s;
      const int64_t first = w < 0 ? divide_up(-w, row.stride) : 0;
      const int64_t end = w < row.x.width ? divide_up(row.x.width - w, row.stride) : 0;
      body(r * row.taps_w + s, h, w, first, end < row.pixels ? end : row.pixels);
    }
  }
}

void correlate(DepthwiseRow row, const float* weights, float* sums) {
  std::memset(sums, 0, row.pixels * row.scratch_stride * sizeof(float));
  for_each_tap(row, [=](int64_t tap, int64_t h, int64_t w, int64_t first, int64_t end) {
    for_each_vector(row.x.top_row.is_plain(), row.channels, [=](int64_t c, auto access) {
      const Vec weight = load(weights + tap * row.scratch_stride + c);
      for (int64_t q = first; q < end; ++q) {
        float* sum = sums + q * row.scratch_stride + c;
        const Vec x = access.get(row.x.top_row, row.x.offset(h, w + q * row.stride, c));
        store(sum, fma(x, weight, load(sum)));
      }
    });
  });
}

void add_weight_gradient(DepthwiseRow row, const float* dy, float* sums) {
  for_each_tap(row, [=](int64_t tap, int64_t h, int64_t w, int64_t first, int64_t end) {
    for_each_vector(row.x.top_row.is_plain(), row.channels, [=](int64_t c, auto access) {
      Vec sum{};
      for (int64_t q = first; q < end; ++q)
        sum = fma(access.get(row.x.top_row, row.x.offset(h, w + q * row.stride, c)),
                  load(dy + q * row.scratch_stride + c), sum);
      float* total = sums + tap * row.scratch_stride + c;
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

// y = sums + (bias + sample_bias) + residual, in the shared buffer that TMA has filled with the
// residual and then stores.
#pragma once

#include "kernels/conv/tiles_sm90.cuh"

namespace ht::cuda::sm90 {

// One filter's two biases. They stay bits until they are added, so that nothing waits for the
// loads.
template <class T>
struct Biases {
  uint32_t of_filter = 0, of_sample = 0;

  HT_DEVICE void load(const CorrelationArgs& a, int image, int filter) {
    if (image >= a.images || filter >= a.filters) return;
    if (a.bias) of_filter = bits_at(a.bias.at(filter), a.bias.dtype);
    if (a.sample_bias) of_sample = bits_at(a.sample_bias.at(image, filter), a.sample_bias.dtype);
  }
  HT_DEVICE float sum(const CorrelationArgs& a) const {
    return value_of(of_filter, a.bias.dtype) + value_of(of_sample, a.sample_bias.dtype);
  }

 private:
  static HT_DEVICE uint32_t bits_at(const std::byte* from, DType dtype) {
    return dtype == DType::f32 ? *reinterpret_cast<const uint32_t*>(from)
                               : *reinterpret_cast<const uint16_t*>(from);
  }
  static HT_DEVICE float value_of(uint32_t bits, DType dtype) {
    return dtype == DType::f32 ? __uint_as_float(bits) : widen<T>(bits, 0);
  }
};

template <class T>
HT_DEVICE uint32_t finished_pair(const float* sums, float2 biases, uint32_t residuals) {
  return round_pair<T>(sums[0] + biases.x + widen<T>(residuals, 0),
                       sums[1] + biases.y + widen<T>(residuals, 1));
}

// Where filters are the product's rows. Each 8x8 matrix is 8 filters by the 8 rows of one column.
template <class T, int kImages, int kCount>
HT_DEVICE void finish_filters(const CorrelationArgs& a, uint32_t buffer, int warp,
                              const Biases<T> (&biases)[kImages][2], const float (&sums)[kCount]) {
  const int lane = lane_id();
  const uint32_t pixel =
      buffer + lane / 16 * 1024 + lane % 8 * 128 + ((2 * warp + lane / 8 % 2) ^ (lane % 8)) * 16;
#pragma unroll
  for (int column = 0; column < kCount / 4; column += 2) {
    uint32_t pairs[4] = {};
    if (a.has_residual) load_matrices4_transposed(pairs, pixel + column * 1024);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float bias = biases[(column + i / 2) % kImages][i % 2].sum(a);
      pairs[i] = finished_pair<T>(sums + 4 * column + 2 * i, {bias, bias}, pairs[i]);
    }
    store_matrices4_transposed(pixel + column * 1024, pairs);
  }
}

// Where pixels are. The buffer holds boxes of 32 filters, in the 64-byte swizzle.
template <class T, int kBlocks, int kCount>
HT_DEVICE void finish_pixels(const CorrelationArgs& a, uint32_t buffer, int warp, const Tile& tile,
                             const float (&sums)[kBlocks][kCount]) {
  const int lane = lane_id();
#pragma unroll
  for (int j = 0; j < kCount / 4; j += 2) {
    Biases<T> biases[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      biases[i / 2][i % 2].load(a, tile.image,
                                tile.filter + 8 * (j + i / 2) + lane % 4 * 2 + i % 2);
#pragma unroll
    for (int m = 0; m < kBlocks; ++m) {
      const uint32_t pixel = buffer + ((j / 4 * kBlocks + m) * 64 + 16 * warp + lane % 16) * 64 +
                             ((j % 4 + lane / 16) ^ (lane / 2 % 4)) * 16;
      uint32_t pairs[4] = {};
      if (a.has_residual) load_matrices4(pairs, pixel);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = finished_pair<T>(sums[m] + 4 * j + 2 * i,
                                    {biases[i / 2][0].sum(a), biases[i / 2][1].sum(a)}, pairs[i]);
      store_matrices4(pixel, pairs);
    }
  }
}

}  // namespace ht::cuda::sm90

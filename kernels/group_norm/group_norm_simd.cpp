#include "kernels/group_norm/group_norm_simd.hpp"

#include "kernels/simd/access.hpp"
#include "kernels/simd/math.hpp"

namespace ht {
namespace {

// Sums are taken over runs of this many pixels, which stay in the first-level cache.
constexpr int64_t kRun = 16;

// Two passes over each run, and Chan's formula between runs: no sum of squares ever has the
// square of the mean taken from it.
[[gnu::flatten]] void moments(Matrix x, int64_t pixels, int64_t channels, float* first,
                              float* offset, float* spread) {
  ReadAhead next(x, x.offset(kRun, 0), channels);
  for (int64_t start = 0; start < pixels; start += kRun) {
    const int64_t end = start + kRun < pixels ? start + kRun : pixels;
    const auto count = static_cast<float>(end - start);
    const float share = count / static_cast<float>(end);
    for_each_vector(x.is_plain(), channels, [&](int64_t c, auto access) {
      const Vec origin = start == 0 ? access.get(x, 0, c) : load(first + c);
      Vec sum{};
      for (int64_t w = start; w < end; ++w) sum += access.get(x, w, c) - origin;
      Vec mean = sum * (1 / count);
      Vec squares{};
      for (int64_t w = start; w < end; ++w) {
        next.fetch(1);
        const Vec distance = access.get(x, w, c) - origin - mean;
        squares = fma(distance, distance, squares);
      }
      if (start > 0) {
        const Vec step = mean - load(offset + c);
        mean = fma(share, step, load(offset + c));
        squares = fma(share * static_cast<float>(start), step * step, squares) + load(spread + c);
      }
      store(first + c, origin);
      store(offset + c, mean);
      store(spread + c, squares);
    });
  }
}

struct Channels {
  Vec mean, rstd, weight, bias;
  bool has_silu;

  Channels(const NormRow& row, int64_t c)
      : mean(load(row.mean + c)),
        rstd(load(row.rstd + c)),
        weight(load(row.weight + c)),
        bias(load(row.bias + c)),
        has_silu(row.silu) {}

  Vec normalised(Vec x) const { return (x - mean) * rstd; }
  Vec output(Vec normalised) const {
    const Vec z = fma(normalised, weight, bias);
    return has_silu ? silu(z) : z;
  }
  Vec gradient_before_activation(Vec normalised, Vec dy) const {
    return has_silu ? dy * silu_derivative(fma(normalised, weight, bias)) : dy;
  }
};

[[gnu::flatten]] void apply(const NormRow& given, Matrix y) {
  const NormRow row = given;
  for_each_vector(
      all_plain(row.x, y), row.pixels, row.channels, [&](int64_t w, int64_t c, auto access) {
        const Channels channels(row, c);
        access.put(y, w, c, channels.output(channels.normalised(access.get(row.x, w, c))));
      });
}

[[gnu::flatten]] void add_gradient_sums(const NormRow& given, Matrix dy, float* dz_sums,
                                        float* product_sums, Matrix dz) {
  const NormRow row = given;
  ReadAhead next_x(row.x, row.x.offset(kRun, 0), row.channels),
      next_dy(dy, dy.offset(kRun, 0), row.channels), next_dz(dz, dz.offset(kRun, 0), row.channels);
  for (int64_t start = 0; start < row.pixels; start += kRun) {
    const int64_t end = start + kRun < row.pixels ? start + kRun : row.pixels;
    for_each_vector(all_plain(row.x, dy, dz), row.channels, [&](int64_t c, auto access) {
      const Channels channels(row, c);
      Vec sum{};
      Vec products{};
      for (int64_t w = start; w < end; ++w) {
        next_x.fetch(1), next_dy.fetch(1);
        if (dz) next_dz.fetch(1);
        const Vec normalised = channels.normalised(access.get(row.x, w, c));
        const Vec gradient = channels.gradient_before_activation(normalised, access.get(dy, w, c));
        sum += gradient;
        products = fma(gradient, normalised, products);
        if (dz) access.put(dz, w, c, gradient);
      }
      store(dz_sums + c, load(dz_sums + c) + sum);
      store(product_sums + c, load(product_sums + c) + products);
    });
  }
}

[[gnu::flatten]] void input_gradient(const NormRow& given, Matrix dy, const float* dz_term,
                                     const float* product_term, Matrix residual, Matrix dx) {
  const NormRow row = given;
  const bool plain = all_plain(row.x, dy, residual, dx);
  for_each_vector(plain, row.pixels, row.channels, [&](int64_t w, int64_t c, auto access) {
    const Channels channels(row, c);
    const Vec normalised = channels.normalised(access.get(row.x, w, c));
    const Vec dz = channels.gradient_before_activation(normalised, access.get(dy, w, c));
    const Vec explained = fma(normalised, load(product_term + c), load(dz_term + c));
    Vec gradient = fma(dz, channels.weight, -explained) * channels.rstd;
    if (residual) gradient += access.get(residual, w, c);
    access.put(dx, w, c, gradient);
  });
}

}  // namespace

template <>
const GroupNormKernels& simd_table_for<GroupNormKernels, kIsa>() {
  static constexpr GroupNormKernels kTable{moments, apply, add_gradient_sums, input_gradient};
  return kTable;
}

}  // namespace ht

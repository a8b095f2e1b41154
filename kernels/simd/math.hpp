// Vector forms of exp and of the activations.
#pragma once

#include <initializer_list>

#include "kernels/simd/vec.hpp"

namespace ht {
inline namespace HT_SIMD_NAME {

// Within 3e-7. Exactly 1 at 0, exactly 0 below -87 (so never a slow subnormal) and infinite above
// 88. NaN stays NaN.
inline Vec exp(Vec x) {
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kLn2High = 0x1.62e4p-1F;
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  // From the highest power down, the polynomial of least error between -ln(2)/2 and ln(2)/2.
  constexpr float kSeries[] = {0x1.0fa83p-7F,  0x1.573a58p-5F, 0x1.555a6ap-3F,
                               0x1.fffdc6p-2F, 0x1.fffff6p-1F, 1};
  // Large values are cut off, but not small ones: what comes of those is masked.
  const Vec limited = min(splat(89), x);
  const Vec rounded = fma(0x1.715476p0F, limited, splat(kRounder));
  const Vec power = rounded - kRounder;
  const Vec rest = fma(-kLn2Low, power, fma(-kLn2High, power, limited));
  Vec series = splat(kSeries[0]);
#pragma GCC unroll 5
  for (int term = 1; term < 6; ++term) series = fma(series, rest, splat(kSeries[term]));
  return x < -87.F ? Vec{} : series * bits_as<Vec>(bits_as<Bits>(rounded) << 23);
}

inline Vec sigmoid(Vec x) { return 1.F / (1.F + exp(-x)); }

inline Vec silu(Vec x) { return x / (1.F + exp(-x)); }

// The normal distribution's cumulative function and density: GELU is x times the first.
struct Normal {
  Vec cumulative, density;
};

// Abramowitz and Stegun's 26.2.17, within 1e-7.
inline Normal normal(Vec x) {
  const Vec density = 0.39894228F * exp(-0.5F * x * x);
  const Vec t = 1.F / fma(0.2316419F, max(x, -x), splat(1));
  Vec series = splat(1.330274429F);
#pragma GCC unroll 4
  for (const float coefficient : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F})
    series = fma(series, t, splat(coefficient));
  const Vec tail = density * series * t;
  return {x < 0.F ? tail : 1.F - tail, density};
}

inline Vec silu_derivative(Vec x) {
  const Vec gate = sigmoid(x);
  return gate * fma(x, 1.F - gate, splat(1));
}

}  // namespace HT_SIMD_NAME
}  // namespace ht

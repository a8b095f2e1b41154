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
  const Vec limited = min(splat(89), max(splat(-88), x));
  const Vec rounded = fma(0x1.715476p0F, limited, splat(kRounder));
  const Vec power = rounded - kRounder;
  const Vec rest = fma(-kLn2Low, power, fma(-kLn2High, power, limited));
  Vec series = fma(1.F / 720, rest, splat(1.F / 120));
  series = fma(series, rest, splat(1.F / 24));
  series = fma(series, rest, splat(1.F / 6));
  series = fma(series, rest, splat(0.5F));
  series = fma(series, rest, splat(1));
  series = fma(series, rest, splat(1));
  const Vec result = series * bits_as<Vec>(bits_as<Bits>(rounded) << 23);
  return x < -87.F ? Vec{} : result;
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

// Floating-point formats of 32 bits or fewer, to and from double.
#pragma once

#include <cstdint>

namespace gpusim {

struct Format {
  int exponent_bits, fraction_bits;
  int unused_bits = 0;  // below the fraction

  constexpr int bits() const { return 1 + exponent_bits + fraction_bits + unused_bits; }
  constexpr int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  constexpr uint32_t sign() const { return 1U << (bits() - 1); }
  constexpr uint32_t infinity() const { return sign() - (sign() >> exponent_bits); }
  constexpr uint32_t nan() const { return sign() - 1; }  // the only one that arithmetic gives
  bool operator==(const Format&) const = default;
};
inline constexpr Format kF32{8, 23}, kTf32{8, 10, 13}, kBf16{8, 7}, kF16{5, 10};

enum class Rounding { nearest_even, nearest_away, toward_zero, down, up };

float decode(Format format, uint32_t bits);
uint32_t encode(Format format, double value, Rounding rounding = Rounding::nearest_even);

// Zero in place of a subnormal.
inline uint32_t flush(Format format, uint32_t bits) {
  return (bits & format.infinity()) != 0 ? bits : bits & format.sign();
}

// x * y + z, with a sticky last bit, so that encoding it rounds only once. The product is exact.
double fused(double x, double y, double z, Rounding rounding = Rounding::nearest_even);

}  // namespace gpusim

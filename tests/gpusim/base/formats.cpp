#include "tests/gpusim/base/formats.hpp"

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace gpusim {

float decode(Format format, uint32_t bits) {
  if (format == kF16) return _cvtsh_ss(bits);
  return std::bit_cast<float>(bits >> format.unused_bits << (23 - format.fraction_bits));
}

uint32_t encode(Format format, double value, Rounding rounding) {
  if (std::isnan(value)) return format.nan();
  const bool negative = std::signbit(value);
  const uint32_t sign = negative ? format.sign() : 0;
  if (std::isinf(value)) return sign | format.infinity();
  if (value == 0) return sign;

  const auto bits = std::bit_cast<uint64_t>(std::fabs(value));
  const uint64_t significand = (bits & ((1ULL << 52) - 1)) | 1ULL << 52;
  const int above_least = static_cast<int>(bits >> 52) - 1023 - format.least_exponent();
  const int dropped = std::min(52 - format.fraction_bits + std::max(-above_least, 0), 63);
  const uint64_t half = 1ULL << (dropped - 1);
  const bool inward =
      rounding == Rounding::toward_zero || rounding == (negative ? Rounding::up : Rounding::down);
  uint64_t nudge = inward ? 0 : 2 * half - 1;
  if (rounding == Rounding::nearest_away) nudge = half;
  if (rounding == Rounding::nearest_even) nudge = half - 1 + (significand >> dropped & 1);

  // The significand's leading bit, and any carry, add to the exponent field.
  const uint64_t field = static_cast<uint64_t>(std::max(above_least, 0)) << format.fraction_bits;
  const uint64_t magnitude = field + ((significand + nudge) >> dropped);
  const uint64_t most = (format.infinity() >> format.unused_bits) - (inward ? 1 : 0);
  return sign | static_cast<uint32_t>(std::min(magnitude, most)) << format.unused_bits;
}

double fused(double x, double y, double z, Rounding rounding) {
  const double product = x * y;
  const double sum = product + z;
  if (sum == 0) return rounding == Rounding::down ? -(-product - z) : sum;
  const bool product_leads = std::fabs(product) > std::fabs(z);
  const double lost = product_leads ? z - (sum - product) : product - (sum - z);
  const auto bits = std::bit_cast<uint64_t>(sum);
  if (!std::isfinite(sum) || lost == 0 || bits % 2 == 1) return sum;
  return std::bit_cast<double>((lost > 0) == (sum > 0) ? bits + 1 : bits - 1);
}

}  // namespace gpusim

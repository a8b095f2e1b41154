#include "tests/support/dtype.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace ht::test {
namespace {

constexpr uint64_t kHalfSign = 0x8000;

// 2^exponent, without the cost of ldexp.
double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

struct HalfFormat {
  int fraction_bits;
  int min_exponent;  // of a normal number

  uint64_t infinity() const { return (kHalfSign - 1) >> fraction_bits << fraction_bits; }

  // Encodings count up with magnitude, so a fraction that rounds up carries into the exponent.
  uint64_t encode(double value) const {
    if (std::isnan(value)) return kHalfSign - 1;
    const uint64_t sign = std::signbit(value) ? kHalfSign : 0;
    if (std::isinf(value)) return sign | infinity();
    const int exponent = std::max(std::ilogb(value), min_exponent);
    const auto steps = std::llrint(std::abs(value) * power_of_two(fraction_bits - exponent));
    const uint64_t binade = static_cast<uint64_t>(exponent - min_exponent) << fraction_bits;
    return sign | std::min<uint64_t>(binade + steps, infinity());
  }

  double decode(uint64_t bits) const {
    const uint64_t magnitude = bits & (kHalfSign - 1);
    const double sign = (bits & kHalfSign) != 0 ? -1 : 1;
    if (magnitude >= infinity()) return magnitude == infinity() ? sign * INFINITY : NAN;
    const int binade = std::max(static_cast<int>(magnitude >> fraction_bits) - 1, 0);
    const auto steps = static_cast<int>(magnitude) - (binade << fraction_bits);
    return sign * steps * power_of_two(binade + min_exponent - fraction_bits);
  }
};

constexpr HalfFormat kBf16{7, -126};
constexpr HalfFormat kFp16{10, -14};

}  // namespace

const char* dtype_name(ht_dtype dtype) {
  switch (dtype) {
    case HT_FLOAT32: return "fp32";
    case HT_BFLOAT16: return "bf16";
    case HT_FLOAT16: return "fp16";
    case HT_INT64: return "int64";
    case HT_UINT8: return "uint8";
    default: return "bool";
  }
}

uint64_t encode(double value, ht_dtype dtype) {
  switch (dtype) {
    case HT_FLOAT32: return std::bit_cast<uint32_t>(static_cast<float>(value));
    case HT_BFLOAT16: return kBf16.encode(value);
    case HT_FLOAT16: return kFp16.encode(value);
    default: return static_cast<int64_t>(value);
  }
}

double decode(uint64_t bits, ht_dtype dtype) {
  switch (dtype) {
    case HT_FLOAT32: return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case HT_BFLOAT16: return kBf16.decode(bits);
    case HT_FLOAT16: return kFp16.decode(bits);
    default: return static_cast<double>(static_cast<int64_t>(bits));
  }
}

double unit_roundoff(ht_dtype dtype) {
  switch (dtype) {
    case HT_FLOAT32: return 0x1p-24;
    case HT_BFLOAT16: return 0x1p-8;
    case HT_FLOAT16: return 0x1p-11;
    default: return 0;
  }
}

}  // namespace ht::test

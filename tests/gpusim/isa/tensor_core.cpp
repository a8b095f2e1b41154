#include "tests/gpusim/isa/tensor_core.hpp"

#include <immintrin.h>

#include <algorithm>
#include <cmath>

#include "tests/gpusim/base/settings.hpp"
#include "tests/gpusim/isa/lanewise.hpp"

namespace gpusim {
namespace {

// As the H100 does it. Every term is cut off 25 bits below the largest exponent, where a product's
// is the sum of its factors'. Their exact sum is then rounded toward zero.
uint32_t exact_sum(const float* a, const TileB& b, int column, Format format, int depth, float c) {
  const auto exponent = [](float x, Format of) {
    return std::max(static_cast<int>(std::bit_cast<uint32_t>(x) >> 23 & 0xff) - 127,
                    of.least_exponent());
  };
  int largest = c != 0 ? exponent(c, kF32) : -133;
  for (int k = 0; k < depth; ++k)
    if (a[k] != 0 && b.at[k][column] != 0)
      largest = std::max(largest, exponent(a[k], format) + exponent(b.at[k][column], format));
  const auto unit = std::bit_cast<double>(static_cast<uint64_t>(1023 + largest - 25) << 52);
  const double units = 1 / unit;
  double sum = std::trunc(c * units);
  for (int k = 0; k < depth; ++k) sum += std::trunc(double{a[k]} * b.at[k][column] * units);
  sum *= unit;
  const uint32_t bits =
      encode(kF32, sum, std::fabs(sum) >= 0x1p128 ? Rounding::nearest_even : Rounding::toward_zero);
  return bits == kF32.sign() ? 0 : bits;
}

// Sums a step's products first, so that regrouping k changes bits here as it does on hardware.
void quick_sums(const TileA& a, const TileB& b, int depth, float (&products)[4][kLanes]) {
  for (int half = 0; half < 2; ++half) {
    __m256 rows[8] = {};
    for (int k = 0; k < depth; ++k)
#pragma GCC unroll 8
      for (int row = 0; row < 8; ++row)
        rows[row] = _mm256_fmadd_ps(_mm256_set1_ps(a.at[8 * half + row][k]),
                                    _mm256_load_ps(b.at[k]), rows[row]);
    const __m256i evens_first = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row)
      _mm256_storeu2_m128(&products[2 * half + 1][4 * row], &products[2 * half][4 * row],
                          _mm256_permutevar8x32_ps(rows[row], evens_first));
  }
}

}  // namespace

void multiply_add(const TileA& a, const TileB& b, Format format, int depth, const Sums& sums) {
  static constexpr uint32_t kZeros[kLanes] = {};
  static const bool exact = settings().exact;
  float products[4][kLanes];
  uint32_t results[4][kLanes];
  if (!exact) quick_sums(a, b, depth, products);
  for (int i = 0; i < 4; ++i) {
    const uint32_t* c = sums.from[i] != nullptr ? sums.from[i] : kZeros;
    for (int lane = 0; exact && lane < kLanes; ++lane)
      results[i][lane] = exact_sum(a.at[lane / 4 + i / 2 * 8], b, lane % 4 * 2 + i % 2, format,
                                   depth, from_lane<float>(c, lane));
    if (exact) continue;
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane)
      to_lane(results[i], lane, products[i][lane] + from_lane<float>(c, lane));
  }
  for (int i = 0; i < 4; ++i) std::memcpy(sums.to[i], results[i], sizeof results[i]);
}

void unpack(Format format, const void* chunk, float* to) {
  const __m128i packed = _mm_loadu_si128(static_cast<const __m128i*>(chunk));
  if (format == kTf32)
    return _mm_storeu_ps(to, _mm_castsi128_ps(_mm_and_si128(packed, _mm_set1_epi32(~0x1fff))));
  _mm256_storeu_ps(to, format == kF16 ? _mm256_cvtph_ps(packed)
                                      : _mm256_castsi256_ps(
                                            _mm256_slli_epi32(_mm256_cvtepu16_epi32(packed), 16)));
}

TileA a_from_registers(const Warp& warp, const std::vector<Value>& registers, Format format) {
  TileA a;
  for (size_t i = 0; i < registers.size(); ++i)
    for (size_t row = 0; row < 8; ++row)
      unpack(format, warp.read(registers[i]) + 4 * row,
             &a.at[row + i % 2 * 8][i / 2 * chunk_elements(format)]);
  return a;
}

}  // namespace gpusim

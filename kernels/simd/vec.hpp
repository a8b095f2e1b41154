// The vector type of the instruction set that this file is being compiled for. Only *_simd.cpp
// files include it. Arithmetic and comparisons use the compiler's vector operators.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#include "kernels/simd/dispatch.hpp"

#if defined(HT_SIMD_AVX512) || defined(HT_SIMD_AVX2)
#include <immintrin.h>
#endif

// Each build has a namespace of its own, so the linker cannot mix their inline functions.
#if defined(HT_SIMD_AVX512)
#define HT_SIMD_NAME avx512
#elif defined(HT_SIMD_AVX2)
#define HT_SIMD_NAME avx2
#else
#define HT_SIMD_NAME portable
#endif

namespace ht {
inline namespace HT_SIMD_NAME {

constexpr Isa kIsa = Isa::HT_SIMD_NAME;
constexpr int kLanes = kIsa == Isa::avx512 ? 16 : kIsa == Isa::avx2 ? 8 : 4;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class To, class From>
To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

inline Vec splat(float value) { return value - Vec{}; }

using UnalignedVec = float __attribute__((vector_size(4 * kLanes), aligned(4)));
inline Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
inline void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

// To an aligned address, past the caches. Other threads see it only after end_streaming().
#if defined(HT_SIMD_AVX512)
inline void stream(float* to, Vec value) { _mm512_stream_ps(to, value); }
inline void end_streaming() { _mm_sfence(); }
#elif defined(HT_SIMD_AVX2)
inline void stream(float* to, Vec value) { _mm256_stream_ps(to, value); }
inline void end_streaming() { _mm_sfence(); }
#else
inline void stream(float* to, Vec value) { store(to, value); }
inline void end_streaming() {}
#endif

// Into the second-level cache. The address need not be valid.
inline void prefetch(uintptr_t address) { __builtin_prefetch(bits_as<const void*>(address), 0, 2); }

#if defined(HT_SIMD_AVX512)

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec sqrt(Vec x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
inline Vec load_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1U << count) - 1, from);
}
inline void store_first(float* to, Vec value, int count) {
  _mm512_mask_storeu_ps(to, (1U << count) - 1, value);
}
inline Vec from_f16(HalfBits x) { return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(x)); }
inline HalfBits to_f16(Vec x) {
  return bits_as<HalfBits>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
inline void interleave(Vec a, Vec b, Vec& low, Vec& high) {
  constexpr Bits kLow = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  low = _mm512_permutex2var_ps(a, bits_as<__m512i>(kLow), b);
  high = _mm512_permutex2var_ps(a, bits_as<__m512i>(kLow + 8), b);
}

#elif defined(HT_SIMD_AVX2)

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec sqrt(Vec x) { return _mm256_sqrt_ps(x); }
inline __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
inline Vec load_first(const float* from, int count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}
inline void store_first(float* to, Vec value, int count) {
  _mm256_maskstore_ps(to, first_lanes(count), value);
}
inline Vec from_f16(HalfBits x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }
inline HalfBits to_f16(Vec x) {
  return bits_as<HalfBits>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
inline void interleave(Vec a, Vec b, Vec& low, Vec& high) {
  const Vec first = _mm256_unpacklo_ps(a, b);
  const Vec second = _mm256_unpackhi_ps(a, b);
  low = _mm256_permute2f128_ps(first, second, 0x20);
  high = _mm256_permute2f128_ps(first, second, 0x31);
}

#else

inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec sqrt(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}
inline Vec load_first(const float* from, int count) {
  Vec value{};
  for (int i = 0; i < count; ++i) value[i] = from[i];
  return value;
}
inline void store_first(float* to, Vec value, int count) {
  for (int i = 0; i < count; ++i) to[i] = value[i];
}
inline Vec from_f16(HalfBits x) {
  const Bits wide = __builtin_convertvector(x, Bits);
  const Bits shifted = (wide & 0x7fff) << 13;
  // Multiplying moves the exponent's bias, and normalises subnormals on the way.
  const Bits finite = bits_as<Bits>(bits_as<Vec>(shifted) * 0x1p112F);
  const Bits magnitude = (wide & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : finite;
  return bits_as<Vec>(magnitude | (wide & 0x8000) << 16);
}
inline HalfBits to_f16(Vec x) {
  const Bits magnitude = bits_as<Bits>(x) & 0x7fffffff;
  const Bits normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding one half leaves the subnormal's rounded digits at the bottom of the mantissa.
  const Bits subnormal = bits_as<Bits>(bits_as<Vec>(magnitude) + 0.5F) - 0x3f000000;
  Bits half = magnitude < 0x38800000 ? subnormal : normal;
  half = magnitude >= 0x47800000 ? Bits{} + 0x7c00 : half;
  half = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : half;
  return __builtin_convertvector(half | (bits_as<Bits>(x) >> 16 & 0x8000), HalfBits);
}
inline void interleave(Vec a, Vec b, Vec& low, Vec& high) {
  low = Vec{a[0], b[0], a[1], b[1]};
  high = Vec{a[2], b[2], a[3], b[3]};
}

#endif

inline Vec fma(float a, Vec b, Vec c) { return fma(splat(a), b, c); }

// For a loop that fills the registers with sums. Left to choose among the instruction's forms on
// AVX2, GCC moves the sums between its 16 registers, and then to the stack.
inline Vec add_product(Vec sum, Vec a, Vec b) {
#if defined(HT_SIMD_AVX2)
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

inline Vec from_bf16(HalfBits x) { return bits_as<Vec>(__builtin_convertvector(x, Bits) << 16); }
inline HalfBits to_bf16(Vec x) {
  const Bits bits = bits_as<Bits>(x);
  const Bits rounded = bits + 0x7fff + (bits >> 16 & 1);
  const Bits quiet_nan = bits | 0x400000;
  return __builtin_convertvector(((bits & 0x7fffffff) > 0x7f800000 ? quiet_nan : rounded) >> 16,
                                 HalfBits);
}

// If either is NaN, these give `b`.
#if defined(HT_SIMD_AVX2)  // where GCC would compare a constant and blend
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

inline Vec lane_indices() {
  Vec indices{};
  for (int i = 0; i < kLanes; ++i) indices[i] = static_cast<float>(i);
  return indices;
}

inline double sum_lanes(Vec x) {
  double sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}

// Transposes a square block, by repeated perfect shuffles.
inline void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i)
      interleave(rows[i], rows[i + kLanes / 2], next[2 * i], next[2 * i + 1]);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

}  // namespace HT_SIMD_NAME
}  // namespace ht

// Scalar conversions, written from the formats' definitions and not from the library's code.
#pragma once

#include <cstdint>

#include "halotile/halotile.h"

namespace ht::test {

inline constexpr ht_dtype kFloatDtypes[] = {HT_FLOAT32, HT_BFLOAT16, HT_FLOAT16};

// As the library's messages spell it.
const char* dtype_name(ht_dtype dtype);
inline int64_t dtype_bytes(ht_dtype dtype) { return (dtype >> 8 & 0xFF) / 8; }

// Floats round to nearest even.
uint64_t encode(double value, ht_dtype dtype);
double decode(uint64_t bits, ht_dtype dtype);

// The largest relative error of one rounding of a normal number; 0 for integers.
double unit_roundoff(ht_dtype dtype);

}  // namespace ht::test

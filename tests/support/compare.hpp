// Comparisons of arrays, for EXPECT_TRUE. A NaN on either side fails each of them.
#pragma once

#include <gtest/gtest.h>

#include "tests/support/array.hpp"

namespace ht::test {

// What fp32 arithmetic may lose, plus `roundings` roundings to the dtype.
inline double tolerance(ht_dtype dtype, double roundings = 1) {
  return 1e-5 + (dtype == HT_FLOAT32 ? 0 : roundings * unit_roundoff(dtype));
}

// By relative L2 error. An infinity must be matched exactly.
testing::AssertionResult is_close(const Array& actual, const Array& expected, double limit);

// Within one rounding to the dtype that `actual` was read from.
inline testing::AssertionResult is_close(const Array& actual, const Array& expected) {
  return is_close(actual, expected, tolerance(actual.dtype));
}

// By the absolute error of each element; 0 asks for equal values.
testing::AssertionResult is_within(const Array& actual, const Array& expected, double limit);
inline testing::AssertionResult is_all(const Array& actual, double value, double limit = 0) {
  return is_within(actual, Array(actual.shape, value), limit);
}

// Tells 0 from -0.
testing::AssertionResult has_same_bits(const Array& actual, const Array& expected);

}  // namespace ht::test

#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "train/base/error.hpp"

namespace train {

using Shape = std::vector<int64_t>;

inline int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

inline std::string shape_text(const Shape& shape) { return "[" + join(shape, ",") + "]"; }

constexpr int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

struct Span {
  int64_t first = 0;
  int64_t count = 0;
};

}  // namespace train

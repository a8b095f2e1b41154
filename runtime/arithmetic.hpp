// Integer helpers for cutting work into pieces.
#pragma once

#include <algorithm>
#include <cstdint>

namespace ht {

constexpr int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

struct Range {
  int64_t first = 0;
  int64_t count = 0;
  constexpr int64_t end() const { return first + count; }
};

// Part `index` of `total` in `parts` parts, of which the earlier ones take the remainder.
constexpr Range even_part(int64_t total, int64_t parts, int64_t index) {
  const int64_t base = total / parts;
  const int64_t extra = total % parts;
  return {index * base + std::min(index, extra), base + (index < extra ? 1 : 0)};
}

// `total` cut into blocks of `size`; the last may be short.
struct Blocks {
  int64_t total = 0;
  int64_t size = 1;

  // The fewest blocks of at most `limit`, as equal as a size in steps of `multiple` allows.
  static constexpr Blocks balanced(int64_t total, int64_t limit, int64_t multiple = 1) {
    if (total == 0) return {0, multiple};
    return {total, round_up(divide_up(total, divide_up(total, limit)), multiple)};
  }
  constexpr int64_t count() const { return divide_up(total, size); }
  constexpr Range operator[](int64_t index) const {
    return {index * size, std::min(size, total - index * size)};
  }
};

// Splits a flat index into coordinates, fastest first.
class Digits {
 public:
  constexpr explicit Digits(int64_t index) : rest_(index) {}
  constexpr int64_t take(int64_t base) {
    const int64_t digit = rest_ % base;
    rest_ /= base;
    return digit;
  }
  constexpr Range take(const Blocks& blocks) { return blocks[take(blocks.count())]; }
  constexpr int64_t rest() const { return rest_; }

 private:
  int64_t rest_;
};

}  // namespace ht

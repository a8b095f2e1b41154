#include "tests/support/random.hpp"

#include <cmath>
#include <numbers>

namespace ht::test {

Random::Random(std::string_view name) : state_(0) {
  for (const char letter : name) state_ = bits() + letter;
}

// SplitMix64.
uint64_t Random::bits() {
  uint64_t word = state_ += 0x9E3779B97F4A7C15;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
  word = (word ^ word >> 27) * 0x94D049BB133111EB;
  return word ^ word >> 31;
}

int32_t Random::between(int32_t low, int32_t high) {
  return low + static_cast<int32_t>(bits() % (high - low + 1));
}

Array Random::normal(const Shape& shape, ht_dtype dtype, double deviation, double mean) {
  const auto uniform = [this] { return static_cast<double>((bits() >> 11) + 1) * 0x1p-53; };
  Array array(shape, mean);
  for (int64_t i = 0; i < array.size(); i += 2) {
    const double radius = deviation * std::sqrt(-2 * std::log(uniform()));
    const double angle = 2 * std::numbers::pi * uniform();
    array.values[i] += radius * std::cos(angle);
    if (i + 1 < array.size()) array.values[i + 1] += radius * std::sin(angle);
  }
  return array.rounded(dtype);
}

}  // namespace ht::test

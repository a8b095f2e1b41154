// Seeded test data. The standard distributions are avoided, as they differ between libraries.
#pragma once

#include <string_view>

#include "tests/support/array.hpp"

namespace ht::test {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}
  // Seeded by a case's name, so that adding a case changes no other.
  explicit Random(std::string_view name);

  uint64_t bits();
  // Both ends included.
  int32_t between(int32_t low, int32_t high);
  bool coin() { return between(0, 1) == 1; }
  ht_dtype float_dtype() { return kFloatDtypes[between(0, 2)]; }
  ht_dtype same_or_fp32(ht_dtype dtype) { return coin() ? dtype : ht_dtype{HT_FLOAT32}; }

  Array normal(const Shape& shape, ht_dtype dtype, double deviation = 1, double mean = 0);

 private:
  uint64_t state_;
};

}  // namespace ht::test

// Lane masks, and small arithmetic.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace gpusim {

constexpr int kLanes = 32;
using Mask = uint32_t;
constexpr Mask kAllLanes = ~0U;

constexpr bool has(Mask mask, int lane) { return (mask >> lane & 1) != 0; }
constexpr int first_lane(Mask mask) { return std::countr_zero(mask); }

// for (int lane : Lanes{mask})
struct Lanes {
  Mask left;
  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  int operator*() const { return first_lane(left); }
  void operator++() { left &= left - 1; }
  bool operator==(const Lanes&) const = default;
};

constexpr uint64_t round_up(uint64_t value, uint64_t step) {
  return (value + step - 1) / step * step;
}

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace gpusim

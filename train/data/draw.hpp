// Random choices on the host, which follow from their arguments alone.
#pragma once

#include <initializer_list>

#include "train/base/purpose.hpp"

namespace train {

// By SplitMix64's finaliser.
inline uint64_t draw(uint64_t seed, Purpose purpose, uint64_t first, uint64_t second = 0) {
  uint64_t state = 0;
  for (const uint64_t word : {seed, static_cast<uint64_t>(purpose), first, second}) {
    state = (state ^ word) + 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    state ^= state >> 31;
  }
  return state;
}

// From 0 up to 1.
inline double fraction(uint64_t bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }

}  // namespace train

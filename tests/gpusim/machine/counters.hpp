// What a launch did, counted for --counters.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "tests/gpusim/base/bits.hpp"

namespace gpusim {

using Addresses = std::array<uint64_t, kLanes>;

struct Counters {
  struct Traffic {
    uint64_t bytes = 0, sectors = 0;
    uint64_t missed = 0;  // sectors that a cache of 2 MiB, empty at the launch, did not hold
    std::vector<uint64_t> cache;

    void count_sector(uint64_t sector);
  };
  Traffic read, written;
  uint64_t blocks = 0, instructions = 0, matrix_instructions = 0, multiply_adds = 0;
  std::map<uint32_t, uint64_t> bank_conflicts;  // by statement

  // One instruction's accesses, of `bytes` a lane.
  void count_global(const Addresses& at, Mask lanes, uint32_t bytes, bool writes);
  void count_shared(const Addresses& at, Mask lanes, uint32_t bytes, uint32_t statement);
};

constexpr uint64_t kSectorBytes = 32;

}  // namespace gpusim

// What the interpreter needs to know about a kernel's control flow.
#pragma once

#include "tests/gpusim/ptx/syntax.hpp"

namespace gpusim::ptx {

// Slots are 32 bits a lane, and a wide register takes two.
constexpr uint32_t kSinkSlot = 0, kCarrySlot = 2, kFirstFreeSlot = 3;

struct Flow {
  // PTX names tens of thousands of registers. Sharing slots keeps a warp's in the cache.
  std::vector<uint32_t> slot;
  uint32_t slots = kFirstFreeSlot;
  std::vector<bool> ever_read;
  // Of each statement, in an order in which only loops run backwards. Lanes that have parted meet
  // again if those of the lowest rank always go first.
  std::vector<uint32_t> rank;
};

Flow analyse(const Function& function);

struct Uses {
  std::vector<int> read, written;
};
Uses uses_of(const Statement& statement);

}  // namespace gpusim::ptx

#include "tests/gpusim/machine/counters.hpp"

#include <algorithm>
#include <span>
#include <utility>

namespace gpusim {
namespace {

// Overwrites `at` with the different units of `unit` bytes that the lanes touch first.
std::span<uint64_t> distinct_units(Addresses& at, Mask lanes, uint64_t unit) {
  auto end = at.begin();
  for (const int lane : Lanes{lanes}) *end++ = at[lane] / unit;
  std::sort(at.begin(), end);
  return {at.begin(), std::unique(at.begin(), end)};
}

}  // namespace

// Direct-mapped, and a third the size of an RTX 3090's L2.
void Counters::Traffic::count_sector(uint64_t sector) {
  constexpr uint64_t kSlots = (2 << 20) / kSectorBytes;
  cache.resize(kSlots);
  ++sectors;
  if (std::exchange(cache[sector % kSlots], sector) != sector) ++missed;
}

void Counters::count_global(const Addresses& at, Mask lanes, uint32_t bytes, bool writes) {
  Traffic& traffic = writes ? written : read;
  Addresses scratch = at;
  traffic.bytes += uint64_t{bytes} * std::popcount(lanes);
  for (const uint64_t sector : distinct_units(scratch, lanes, kSectorBytes))
    traffic.count_sector(sector);
}

// Shared memory serves 128 bytes at once: a warp's words, half a warp's pairs or a quarter's quads.
// Each further turn that such a group needs is one conflict.
void Counters::count_shared(const Addresses& at, Mask lanes, uint32_t bytes, uint32_t statement) {
  const uint32_t unit = std::max(bytes, 4U), group = 128 / unit;
  for (uint32_t first = 0; first < kLanes; first += group) {
    const Mask members = lanes & kAllLanes >> (kLanes - group) << first;
    Addresses scratch = at;
    std::array<uint32_t, kLanes> turns{};
    for (const uint64_t index : distinct_units(scratch, members, unit)) ++turns[index % group];
    if (const uint32_t most = std::ranges::max(turns); most > 1)
      bank_conflicts[statement] += most - 1;
  }
}

}  // namespace gpusim

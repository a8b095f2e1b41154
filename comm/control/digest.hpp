// A 64-bit fingerprint, for telling honest ranks' calls apart.
#pragma once

#include <cstdint>
#include <string_view>

namespace ht {

// Both arguments are often tiny, such as ranks, so no tiny pair may cancel or give a tiny result.
// The last steps are SplitMix64's.
constexpr uint64_t add_to_digest(uint64_t digest, uint64_t value) {
  uint64_t mixed = (digest + 1) * 0x9e3779b97f4a7c15 + value;
  mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
  mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
  return mixed ^ mixed >> 31;
}

constexpr uint64_t digest_of(std::string_view text) {
  uint64_t digest = text.size();
  for (const char letter : text) digest = add_to_digest(digest, static_cast<uint8_t>(letter));
  return digest;
}

}  // namespace ht

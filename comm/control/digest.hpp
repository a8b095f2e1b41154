// A 64-bit fingerprint, for telling honest ranks' calls apart.
#pragma once

#include <cstdint>
#include <string_view>

namespace ht {

constexpr uint64_t add_to_digest(uint64_t digest, uint64_t value) {
  const uint64_t mixed = (digest ^ value) * 0x9e3779b97f4a7c15;
  return (mixed ^ mixed >> 29) + 1;
}

constexpr uint64_t digest_of(std::string_view text) {
  uint64_t digest = text.size();
  for (const char letter : text) digest = add_to_digest(digest, static_cast<uint8_t>(letter));
  return digest;
}

}  // namespace ht

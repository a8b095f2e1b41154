#pragma once

#include <cstdint>

namespace ht {

// The serial numbers of the latest calls that a device has started and finished. Plain words, since
// a GPU writes its own.
struct Progress {
  uint64_t started = 0, finished = 0;
};

inline uint64_t read_shared(const uint64_t& word) {
  return __atomic_load_n(&word, __ATOMIC_ACQUIRE);
}
inline void write_shared(uint64_t& word, uint64_t value) {
  __atomic_store_n(&word, value, __ATOMIC_RELEASE);
}

}  // namespace ht

// Device memory that shows misuse. It starts as NaN in every float dtype, and has canaries on both
// sides, which are checked when it is freed. Under AddressSanitizer it has the exact size instead,
// so that stray reads are caught too.
#pragma once

#include <cstddef>
#include <cstdint>

#include "halotile/halotile.h"

namespace ht::test {

class Buffer {
 public:
  // Starts `misalignment` bytes past a multiple of 64.
  Buffer(int64_t bytes, int64_t misalignment);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  ht_device device() const { return {HT_DEVICE_CPU, 0}; }
  std::byte* data() const { return allocation_ + before_; }
  int64_t bytes() const { return bytes_; }

  // Offsets count from data().
  void poison(int64_t offset, int64_t bytes) const;
  bool is_poisoned(int64_t offset, int64_t bytes) const;

 private:
  // Each buffer has its own NaN, so that one's canary copied over another's still shows.
  std::byte pattern_[256 + 2];
  int64_t before_, bytes_;
  std::byte* allocation_;
};

}  // namespace ht::test

#include "tests/support/buffer.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "tests/support/status.hpp"

namespace ht::test {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kCanaryBytes = 0;
#else
constexpr int64_t kCanaryBytes = 256;
#endif

constexpr int64_t kRun = 256;  // bytes of the pattern that are handled at once

// NaN as bf16, as fp16 and, repeated, as fp32.
uint16_t next_nan() {
  static std::atomic<unsigned> count;
  return 0x7F81 + count.fetch_add(1, std::memory_order_relaxed) % 0x3F;
}

}  // namespace

Buffer::Buffer(int64_t bytes, int64_t misalignment)
    : before_(kCanaryBytes + misalignment), bytes_(bytes) {
  const uint16_t nan = next_nan();
  for (size_t i = 0; i < sizeof pattern_; i += sizeof nan)
    std::memcpy(pattern_ + i, &nan, sizeof nan);
  const int64_t total = before_ + bytes + kCanaryBytes;
  void* allocation = nullptr;
  check(ht_allocate(device(), total, &allocation));
  allocation_ = static_cast<std::byte*>(allocation);
  poison(-before_, total);
}

Buffer::~Buffer() {
  EXPECT_TRUE(is_poisoned(-before_, before_))
      << "a write before a buffer of " << bytes_ << " bytes";
  EXPECT_TRUE(is_poisoned(bytes_, kCanaryBytes))
      << "a write past a buffer of " << bytes_ << " bytes";
  EXPECT_EQ(ht_free(device(), allocation_), HT_OK);
}

void Buffer::poison(int64_t offset, int64_t bytes) const {
  const std::byte* pattern = pattern_ + (before_ + offset) % 2;
  for (int64_t done = 0; done < bytes; done += kRun)
    std::memcpy(data() + offset + done, pattern, std::min(kRun, bytes - done));
}

bool Buffer::is_poisoned(int64_t offset, int64_t bytes) const {
  const std::byte* pattern = pattern_ + (before_ + offset) % 2;
  for (int64_t done = 0; done < bytes; done += kRun)
    if (std::memcmp(data() + offset + done, pattern, std::min(kRun, bytes - done)) != 0)
      return false;
  return true;
}

}  // namespace ht::test

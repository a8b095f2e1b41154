#include "tests/support/buffer.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>

#include "tests/support/stream.hpp"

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

constexpr ht_device kHost{HT_DEVICE_CPU, 0};

void transfer(void* from, ht_device source, void* to, ht_device target, int64_t bytes) {
  static auto* const streams = new std::map<int, Stream>;
  const ht_device gpu = source.type == HT_DEVICE_CUDA ? source : target;
  const Stream& stream =
      streams->try_emplace(gpu.index, ht_stream_desc{.device = gpu}).first->second;
  const ht_tensor x{from, source, 1, HT_UINT8, &bytes}, y{to, target, 1, HT_UINT8, &bytes};
  stream.finish(ht_copy(&x, &y, stream));
}

}  // namespace

bool is_simulated(ht_device device) {
  return device.type == HT_DEVICE_CUDA && std::getenv("GPUSIM_ARCH") != nullptr;
}

Buffer::Buffer(int64_t bytes, int64_t misalignment)
    : canary_(is_simulated(device_) ? 0 : kCanaryBytes),
      before_(canary_ + misalignment),
      bytes_(bytes) {
  const uint16_t nan = next_nan();
  for (size_t i = 0; i < sizeof pattern_; i += sizeof nan)
    std::memcpy(pattern_ + i, &nan, sizeof nan);
  const int64_t total = before_ + bytes + canary_;
  void* allocation = nullptr;
  check(ht_allocate(device_, total, &allocation));
  allocation_ = static_cast<std::byte*>(allocation);
  const Window all(*this, -before_, total, Window::kBlank);
  all.poison(-before_, total);
  all.save();
}

Buffer::~Buffer() {
  EXPECT_TRUE(is_poisoned(-before_, before_))
      << "a write before a buffer of " << bytes_ << " bytes";
  EXPECT_TRUE(is_poisoned(bytes_, canary_)) << "a write past a buffer of " << bytes_ << " bytes";
  EXPECT_EQ(ht_free(device_, allocation_), HT_OK);
}

Buffer::Window::Window(const Buffer& buffer, int64_t first, int64_t count, Start start)
    : buffer_(buffer), first_(first), start_(buffer.data() + first) {
  if (buffer.device_.type != HT_DEVICE_CUDA || count == 0) return;
  copy_.resize(count);
  if (start == kFilled) transfer(start_, buffer.device_, copy_.data(), kHost, count);
  start_ = copy_.data();
}

void Buffer::Window::save() const {
  if (!copy_.empty())
    transfer(start_, kHost, buffer_.data() + first_, buffer_.device_, std::ssize(copy_));
}

void Buffer::Window::poison(int64_t offset, int64_t bytes) const {
  const std::byte* pattern = buffer_.pattern_ + (buffer_.before_ + offset) % 2;
  for (int64_t done = 0; done < bytes; done += kRun)
    std::memcpy(at(offset + done), pattern, std::min(kRun, bytes - done));
}

bool Buffer::Window::is_poisoned(int64_t offset, int64_t bytes) const {
  const std::byte* pattern = buffer_.pattern_ + (buffer_.before_ + offset) % 2;
  for (int64_t done = 0; done < bytes; done += kRun)
    if (std::memcmp(at(offset + done), pattern, std::min(kRun, bytes - done)) != 0) return false;
  return true;
}

}  // namespace ht::test

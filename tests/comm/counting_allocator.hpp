// Allocator callbacks that keep count, and check the promises of memory.h. The memory is guarded.
#pragma once

#include <map>
#include <thread>

#include "tests/support/buffer.hpp"
#include "tests/support/status.hpp"

namespace ht::test {

class CountingAllocator {
 public:
  // Refuses every request after the first `granted`.
  explicit CountingAllocator(int granted = INT32_MAX) : granted_(granted) {}
  CountingAllocator(const CountingAllocator&) = delete;
  ~CountingAllocator() { EXPECT_EQ(live_bytes(), 0) << "memory was never freed"; }

  operator const ht_allocator*() const { return &callbacks_; }

  int requests() const { return requests_; }
  void grant_all() { granted_ = INT32_MAX; }

  int64_t live_bytes() const {
    int64_t bytes = 0;
    for (const auto& [data, buffer] : live_) bytes += buffer->bytes();
    return bytes;
  }

 private:
  static CountingAllocator& enter(void* context, ht_device device) {
    auto& self = *static_cast<CountingAllocator*>(context);
    EXPECT_EQ(std::this_thread::get_id(), self.owner_);
    EXPECT_EQ(device.type, HT_DEVICE_CPU);
    return self;
  }

  static void* allocate(void* context, ht_device device, size_t bytes) {
    CountingAllocator& self = enter(context, device);
    if (++self.requests_ > self.granted_) return nullptr;
    auto buffer = std::make_unique<Buffer>(static_cast<int64_t>(bytes), 0);
    void* data = buffer->data();
    self.live_[data] = std::move(buffer);
    return data;
  }

  static void free(void* context, ht_device device, void* data) {
    EXPECT_EQ(enter(context, device).live_.erase(data), 1U) << "freed what it did not hold";
  }

  const ht_allocator callbacks_{this, allocate, free};
  const std::thread::id owner_ = std::this_thread::get_id();
  std::map<void*, std::unique_ptr<Buffer>> live_;
  int granted_;
  int requests_ = 0;
};

}  // namespace ht::test

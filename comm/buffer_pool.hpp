#pragma once

#include <deque>

#include "runtime/memory.hpp"
#include "runtime/stream.hpp"

namespace ht {

// Buffers of one size that pass between streams. Each comes back with the marker after which it is
// free, and its next user waits for that.
class BufferPool {
 public:
  BufferPool(Allocator allocator, size_t bytes) : allocator_(allocator), bytes_(bytes) {}

  std::byte* take(Stream& user) {
    // With one buffer, filling it could never overlap with using it.
    constexpr size_t kFewest = 2;
    if (returned_.empty() || buffers_.size() < kFewest)
      return buffers_.emplace_back(allocator_.allocate(bytes_)).get();
    const Returned oldest = returned_.front();
    returned_.pop_front();
    user.wait(oldest.free_after);
    return oldest.data;
  }

  void give_back(std::byte* data, Marker free_after) {
    returned_.push_back({data, std::move(free_after)});
  }

 private:
  struct Returned {
    std::byte* data;
    Marker free_after;
  };
  Allocator allocator_;
  size_t bytes_;
  std::deque<Allocator::Buffer> buffers_;
  std::deque<Returned> returned_;
};

}  // namespace ht

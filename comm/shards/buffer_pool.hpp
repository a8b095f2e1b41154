#pragma once

#include <deque>

#include "runtime/memory.hpp"
#include "runtime/stream.hpp"

namespace ht {

// Buffers of one size that pass between streams. Each comes back with the marker after which it is
// free, and its next user waits for that. With `fewest` 1, filling never overlaps with use.
class BufferPool {
 public:
  BufferPool(Allocator allocator, size_t bytes, size_t fewest = 2)
      : allocator_(allocator), bytes_(bytes), fewest_(fewest) {}

  std::byte* take(Stream& user) {
    if (returned_.empty() || buffers_.size() < fewest_)
      return buffers_.emplace_back(allocator_.allocate(bytes_)).get();
    const Returned oldest = returned_.front();
    returned_.pop_front();
    user.wait(oldest.free_after);
    return oldest.data;
  }

  void give_back(std::byte* data, Marker free_after) {
    returned_.push_back({data, std::move(free_after)});
  }

  // Frees the buffers if all are back, without waiting for their markers.
  void trim() {
    if (returned_.size() < buffers_.size()) return;
    returned_.clear();
    buffers_.clear();
  }

 private:
  struct Returned {
    std::byte* data;
    Marker free_after;
  };
  Allocator allocator_;
  size_t bytes_, fewest_;
  std::deque<Allocator::Buffer> buffers_;
  std::deque<Returned> returned_;
};

}  // namespace ht

// Device memory that shows misuse. It starts as NaN in every float dtype, and has canaries on both
// sides, which are checked when it is freed. Under AddressSanitizer or the GPU simulator it has the
// exact size instead, so that stray reads are caught too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "halotile/halotile.h"

namespace ht::test {

// Where new buffers go. A BackendTest sets it for its own length.
inline ht_device test_device{HT_DEVICE_CPU, 0};

bool is_simulated(ht_device device);

class Buffer {
 public:
  // Starts `misalignment` bytes past a multiple of 64.
  Buffer(int64_t bytes, int64_t misalignment);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  ht_device device() const { return device_; }
  std::byte* data() const { return allocation_ + before_; }
  int64_t bytes() const { return bytes_; }

  // The host's way to `count` bytes from `first` on, which counts from data(). On a GPU it is a
  // copy, which `save` sends back.
  class Window {
   public:
    enum Start { kFilled, kBlank };
    Window(const Buffer& buffer, int64_t first, int64_t count, Start start = kFilled);

    std::byte* at(int64_t offset) const { return start_ + (offset - first_); }
    void poison(int64_t offset, int64_t bytes) const;
    bool is_poisoned(int64_t offset, int64_t bytes) const;
    void save() const;

   private:
    const Buffer& buffer_;
    int64_t first_;
    std::vector<std::byte> copy_;
    std::byte* start_;
  };

  bool is_poisoned(int64_t offset, int64_t bytes) const {
    return Window(*this, offset, bytes).is_poisoned(offset, bytes);
  }

 private:
  // Each buffer has its own NaN, so that one's canary copied over another's still shows.
  std::byte pattern_[256 + 2];
  ht_device device_ = test_device;
  int64_t canary_, before_, bytes_;
  std::byte* allocation_;
};

}  // namespace ht::test

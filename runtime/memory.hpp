#pragma once

#include <cstddef>
#include <memory>

#include "halotile/memory.h"

namespace ht {

constexpr size_t kAlignment = 64;

// Refuses a device that cannot be used. Zero means the CPU.
ht_device resolve_device(ht_device device);

void* allocate(ht_device device, size_t bytes);
void release(ht_device device, void* data);
void release_quietly(ht_device device, void* data) noexcept;  // for destructors

// Where a long-lived object gets its memory: the caller's callbacks, or else our own.
class Allocator {
 public:
  Allocator(ht_device device, const ht_allocator* callbacks);

  struct Deleter {
    ht_device device;
    ht_allocator callbacks;
    void operator()(std::byte* data) const;
  };
  using Buffer = std::unique_ptr<std::byte, Deleter>;

  Buffer allocate(size_t bytes) const;

 private:
  Deleter source_;
};

}  // namespace ht

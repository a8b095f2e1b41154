#include "runtime/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "runtime/error.hpp"
#include "runtime/gpu.hpp"

namespace ht {

ht_device resolve_device(ht_device device) {
  if (device.type == 0 || device.type == HT_DEVICE_CPU) return {HT_DEVICE_CPU, 0};
  if (device.type != HT_DEVICE_CUDA && device.type != HT_DEVICE_CUDA_HOST)
    refuse("device.type is ", device.type, ", but must be HT_DEVICE_CPU or HT_DEVICE_CUDA");
  gpu_backend().require_usable(device.index);
  return device;
}

void* allocate(ht_device device, size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  if (resolve_device(device).type != HT_DEVICE_CPU) return gpu_backend().allocate(device, bytes);
  // Huge pages spare the kernels' strided walks most of their TLB misses.
  constexpr size_t kHugePage = size_t{2} << 20;
  const bool huge = bytes >= kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : kAlignment, bytes) != 0)
    fail(HT_OUT_OF_MEMORY, "could not allocate ", bytes, " bytes of host memory");
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

void release(ht_device device, void* data) {
  if (resolve_device(device).type != HT_DEVICE_CPU) return gpu_backend().release(device, data);
  std::free(data);
}

void release_quietly(ht_device device, void* data) noexcept {
  try {
    release(device, data);
  } catch (const Error&) {  // the GPU has failed, which its stream reports
  }
}

Allocator::Allocator(ht_device device, const ht_allocator* callbacks)
    : source_{device, callbacks != nullptr ? *callbacks : ht_allocator{}} {
  if (callbacks != nullptr && (callbacks->allocate == nullptr || callbacks->free == nullptr))
    refuse("allocator lacks a callback; set both allocate and free, or pass no allocator");
}

Allocator::Buffer Allocator::allocate(size_t bytes) const {
  const ht_allocator& callbacks = source_.callbacks;
  if (callbacks.allocate == nullptr)
    return {static_cast<std::byte*>(ht::allocate(source_.device, bytes)), source_};
  void* data = callbacks.allocate(callbacks.context, source_.device, std::max<size_t>(bytes, 1));
  if (data == nullptr) fail(HT_OUT_OF_MEMORY, "the allocator refused ", bytes, " bytes");
  Buffer buffer(static_cast<std::byte*>(data), source_);
  if (reinterpret_cast<uintptr_t>(data) % kAlignment != 0)
    refuse("the allocator returned memory that is not aligned to ", kAlignment, " bytes");
  return buffer;
}

void Allocator::Deleter::operator()(std::byte* data) const {
  if (callbacks.free != nullptr)
    callbacks.free(callbacks.context, device, data);
  else
    release_quietly(device, data);
}

}  // namespace ht

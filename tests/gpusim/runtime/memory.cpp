// Allocating, copying and setting memory.
#include "tests/gpusim/runtime/module.hpp"
#include "tests/gpusim/runtime/span.hpp"
#include "tests/gpusim/runtime/stream.hpp"
#include "tests/gpusim/runtime/timeline.hpp"

using namespace gpusim;

namespace {

void copy_now(void* to_pointer, const void* from_pointer, uint64_t bytes) {
  const Span to(to_pointer, bytes, "a copy"), from(from_pointer, bytes, "a copy");
  if (to.data == nullptr) return;
  if (from.data == nullptr) return static_cast<void>(std::memset(to.data, 0, bytes));
  std::memmove(to.data, from.data, bytes);
  // Between devices, a byte that nothing wrote stays so.
  bool written = true;
  for (uint64_t done = 0; done < bytes; written = !written) {
    const uint64_t end =
        from.region == nullptr
            ? bytes
            : from.region->run_end(from.offset + done, bytes - done, written) - from.offset;
    if (to.region != nullptr) to.region->set_written(to.offset + done, end - done, written);
    if (to.region == nullptr && end < bytes)
      stop(text("unwritten memory: a copy to the host reads ",
                allocations().describe(from.address + end), ", which nothing wrote"));
    done = end;
  }
}

void check_direction(const Span& to, const Span& from, cudaMemcpyKind kind) {
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  if (kind == cudaMemcpyDefault || (to.on_device() == to_device && from.on_device() == from_device))
    return;
  stop(text("wrong device: a copy's kind does not fit its source, ",
            allocations().describe(from.address), ", and its destination, ",
            allocations().describe(to.address)));
}

// As on hardware, a pageable source is read at once, and a pageable destination makes the host
// wait.
void copy(void* to_pointer, const void* from_pointer, size_t bytes, cudaMemcpyKind kind,
          CUstream_st& stream, bool synchronous) {
  if (bytes == 0) return;
  const Span to(to_pointer, bytes, "a copy"), from(from_pointer, bytes, "a copy");
  check_direction(to, from, kind);
  if (from.is_pageable() && to.on_device() && !stream.capture) {
    if (synchronous) stream.synchronize();
    const auto staged = std::make_shared<std::vector<std::byte>>(
        from.data, from.data + (settings().dry ? 0 : bytes));
    return stream.submit(
        on_timeline("transfer", bytes, [=] { copy_now(to_pointer, staged->data(), bytes); }));
  }
  const bool stays_on_devices = to.on_device() && from.on_device();
  stream.submit(on_timeline(stays_on_devices ? "copy" : "transfer", bytes,
                            [=] { copy_now(to_pointer, from_pointer, bytes); }));
  if (synchronous ? !stays_on_devices : to.is_pageable() && !stream.capture) stream.synchronize();
}

void set(void* pointer, int value, size_t bytes, CUstream_st& stream) {
  if (bytes == 0) return;
  const Span span(pointer, bytes, "a memset");
  if (span.is_pageable() || !allocations().may_access(stream.device, *span.allocation))
    stop(text("wrong device: a memset on GPU ", stream.device, " is given ",
              allocations().describe(span.address)));
  stream.submit(on_timeline("memset", bytes, [=] {
    const Span to(pointer, bytes, "a memset");
    if (to.data != nullptr) std::memset(to.data, value, bytes);
    if (to.region != nullptr) to.region->set_written(to.offset, bytes);
  }));
}

void* allocate(int device, size_t bytes) {
  require_unspoilt(current_device());
  choose_device(current_device());
  if (bytes == 0) return nullptr;
  const Allocation* made = allocations().allocate(device, bytes);
  if (made == nullptr) {
    queue().finish_device(device);  // which may free some
    made = allocations().allocate(device, bytes);
  }
  require(made != nullptr, cudaErrorMemoryAllocation);
  return reinterpret_cast<void*>(made->address);  // NOLINT(performance-no-int-to-ptr)
}

Allocation& to_free(void* pointer, bool pinned) {
  const auto address = reinterpret_cast<uint64_t>(pointer);
  Allocation* allocation = allocations().find(address);
  if (allocation == nullptr || allocation->address != address ||
      (allocation->device == kHost) != pinned)
    stop(text("out of range: a free of ", allocations().describe(address)));
  return *allocation;
}

void free_now(void* pointer, bool pinned) {
  if (pointer == nullptr) return;
  require_no_strict_capture();
  const int device = to_free(pointer, pinned).device;
  pinned ? queue().finish_all() : queue().finish_device(device);
  allocations().free(to_free(pointer, pinned));
}

CUstream_st& uncaptured(cudaStream_t handle) {
  CUstream_st& stream = find_stream(handle);
  if (stream.capture) stop("unsupported: allocating or freeing inside a graph");
  return stream;
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return call([&] {
    require_no_strict_capture();
    *pointer = allocate(current_device(), bytes);
  });
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return call([&] {
    require_no_strict_capture();
    *pointer = allocate(kHost, bytes);
  });
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return cudaHostAlloc(pointer, bytes, 0);
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* pinned, unsigned) {
  return call([&] {
    require(!Span(pinned, 1, "a look-up").is_pageable());
    *on_device = pinned;
  });
}

cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t handle) {
  return call([&] {
    const CUstream_st& stream = uncaptured(handle);
    // It can reuse what is freed earlier in the stream, so the peak must not count that.
    if (settings().dry) queue().finish(stream.last);
    *pointer = allocate(stream.device, bytes);
  });
}

cudaError_t cudaFree(void* pointer) {
  return call([&] { free_now(pointer, false); });
}

cudaError_t cudaFreeHost(void* pointer) {
  return call([&] { free_now(pointer, true); });
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  return call([&] {
    if (pointer != nullptr)
      uncaptured(stream).submit([=] { allocations().free(to_free(pointer, false)); });
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    *total = settings().memory_bytes;
    *free = *total - allocations().used(current_device());
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return call([&] {
    const Allocation* allocation = allocations().find(reinterpret_cast<uint64_t>(pointer));
    *attributes = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
    if (allocation == nullptr) return;
    const bool pinned = allocation->device == kHost;
    *attributes = {.type = pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
                   .device = pinned ? current_device() : allocation->device,
                   .devicePointer = const_cast<void*>(pointer),
                   .hostPointer = pinned ? const_cast<void*>(pointer) : nullptr};
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return call([&] { copy(to, from, bytes, kind, find_stream(stream), false); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return call([&] { copy(to, from, bytes, kind, find_stream(nullptr), true); });
}

extern "C" cudaError_t cudaMemcpy_ptds(void* to, const void* from, size_t bytes,
                                       cudaMemcpyKind kind) {
  return call([&] { copy(to, from, bytes, kind, find_stream(cudaStreamPerThread), true); });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return call([&] { set(to, value, bytes, find_stream(stream)); });
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

cudaError_t cudaGetSymbolAddress(void** pointer, const void* symbol) {
  return call([&] { *pointer = find_variable(symbol); });
}

cudaError_t cudaMemcpyToSymbol(const void* symbol, const void* from, size_t bytes, size_t offset,
                               cudaMemcpyKind kind) {
  return call(
      [&] { copy(find_variable(symbol) + offset, from, bytes, kind, find_stream(nullptr), true); });
}

cudaError_t cudaMemcpyFromSymbol(void* to, const void* symbol, size_t bytes, size_t offset,
                                 cudaMemcpyKind kind) {
  return call(
      [&] { copy(to, find_variable(symbol) + offset, bytes, kind, find_stream(nullptr), true); });
}

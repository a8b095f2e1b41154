#include "train/device/pool.hpp"

#include <algorithm>
#include <bit>

#include "train/device/check.hpp"

namespace train {
namespace {

size_t gpu_bytes = 0, peak_gpu_bytes = 0;

}  // namespace

size_t peak_pooled_gpu_bytes() { return peak_gpu_bytes; }

void* imaginary_memory(size_t bytes) {
  constexpr size_t kAlignment = 256;
  static uintptr_t next = uintptr_t{1} << 56;
  const uintptr_t address = next;
  next += (bytes / kAlignment + 1) * kAlignment;
  return std::bit_cast<void*>(address);
}

Pool::~Pool() {
  settle();
  free_idle();
}

Tensor Pool::take(const Shape& shape, ht_dtype dtype) {
  const auto bytes = static_cast<size_t>(element_count(shape) * dtype_bytes(dtype));
  const auto has_idle = [](const auto& entry) { return !entry.second.idle.empty(); };
  const auto lender = lends_larger_
                          ? std::find_if(by_size_.lower_bound(bytes), by_size_.end(), has_idle)
                          : by_size_.end();
  Buffers& buffers = lender != by_size_.end() ? lender->second : by_size_[bytes];
  void* data = nullptr;
  if (buffers.idle.empty()) {
    if (is_dry_)
      data = imaginary_memory(bytes);
    else
      check(ht_allocate(device_, bytes, &data));
    bytes_taken_ += bytes;
    if (device_.type == HT_DEVICE_CUDA) gpu_bytes += bytes;
    peak_gpu_bytes = std::max(peak_gpu_bytes, gpu_bytes);
  } else {
    data = buffers.idle.back();
    buffers.idle.pop_back();
  }
  std::vector<void*>& dead = reuse_ == Reuse::at_once ? buffers.idle : buffers.unsettled;
  return {data, device_, dtype, shape, {data, [&dead](void* freed) { dead.push_back(freed); }}};
}

void Pool::settle() {
  for (auto& [bytes, buffers] : by_size_) {
    buffers.idle.insert(buffers.idle.end(), buffers.unsettled.begin(), buffers.unsettled.end());
    buffers.unsettled.clear();
  }
}

void Pool::free_idle() noexcept {
  for (auto& [bytes, buffers] : by_size_) {
    if (!is_dry_)
      for (void* data : buffers.idle) ht_free(device_, data);
    if (device_.type == HT_DEVICE_CUDA) gpu_bytes -= bytes * buffers.idle.size();
    buffers.idle.clear();
  }
}

}  // namespace train

// Memory that is kept by size, so that no step after the first few allocates.
#pragma once

#include <map>
#include <vector>

#include "train/device/tensor.hpp"

namespace train {

// Overlaps no other, and must never be read.
void* imaginary_memory(size_t bytes);

// The most that this process's pools have held on a GPU.
size_t peak_pooled_gpu_bytes();

// Must outlive its tensors, and the work on them.
class Pool {
 public:
  enum class Reuse {
    at_once,      // safe if all work on the memory is in one stream's order
    once_settled  // for memory that the host or a second stream writes
  };

  // A dry one hands out addresses with nothing behind them.
  Pool(ht_device device, Reuse reuse, bool is_dry = false)
      : device_(device), reuse_(reuse), is_dry_(is_dry) {}
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  Tensor take(const Shape& shape, ht_dtype dtype);
  // From now on, a larger idle buffer serves where none of the right size is idle.
  void lend_larger() { lends_larger_ = true; }
  // Says that all work on the dead tensors is done.
  void settle();
  void free_idle() noexcept;
  size_t bytes_taken() const { return bytes_taken_; }  // ever

 private:
  struct Buffers {
    std::vector<void*> idle;  // the last one freed is still in cache
    std::vector<void*> unsettled;
  };

  ht_device device_;
  Reuse reuse_;
  bool is_dry_, lends_larger_ = false;
  size_t bytes_taken_ = 0;
  std::map<size_t, Buffers> by_size_;
};

}  // namespace train

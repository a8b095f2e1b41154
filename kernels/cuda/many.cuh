// One launch over many flat tensors, whose descriptions travel among the kernel's parameters.
#pragma once

#include "kernels/cuda/launcher.hpp"
#include "kernels/cuda/numbers.cuh"

namespace ht::cuda {

// Parameters may fill 4 KiB, or 32 KiB from CUDA 12.1 on. Some is left for the rest.
constexpr int kTableBytes = (CUDART_VERSION >= 12010 ? 32 : 4) * 1024 - 512;

template <class Entry>
struct Many {
  static constexpr int kCapacity = kTableBytes / (sizeof(Entry) + sizeof(int));
  int count = 0, blocks = 0;
  int first_block[kCapacity];
  Entry entries[kCapacity];

  bool is_full() const { return count == kCapacity; }
  void add(const Entry& entry, int64_t its_blocks) {
    first_block[count] = blocks;
    entries[count++] = entry;
    blocks = narrow(blocks + its_blocks, "the number of blocks");
  }

  // This block's entry, and its number among the blocks of that entry.
  HT_DEVICE const Entry& find(int64_t& block) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_block[middle] <= blockIdx.x ? low : high) = middle;
    }
    block = blockIdx.x - first_block[low];
    return entries[low];
  }
};

}  // namespace ht::cuda

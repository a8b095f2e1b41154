// Device memory and pinned host memory.
//
// Device addresses lie in a range that the host cannot touch. They are never used twice, and have
// gaps between them, so a stale or stray pointer never lands in another allocation by chance.
#pragma once

#include <string>

#include "tests/gpusim/memory/region.hpp"

namespace gpusim {

constexpr int kHost = -1;

struct Allocation {
  uint64_t address, bytes;
  int device;  // or kHost
  bool freed = false;
  std::unique_ptr<Region> region;  // null for device memory in a dry run

  // Pinned memory starts a little way into its region, to be aligned.
  uint64_t region_address() const {
    return device == kHost ? reinterpret_cast<uint64_t>(region->data()) : address;
  }
  bool holds(uint64_t at, uint64_t count) const {
    return at >= address && count <= bytes && at - address <= bytes - count;
  }
};

class Allocations {
 public:
  Allocations();

  // Null if the device is full.
  Allocation* allocate(int device, uint64_t bytes);
  void free(Allocation& allocation);
  // The allocation that holds this byte, or null.
  Allocation* find(uint64_t address, bool even_freed = false);
  // The one that a stray address most likely came from, or null.
  const Allocation* nearest(uint64_t address) const;
  bool is_device_address(uint64_t address) const;
  // "16 bytes past the end of the 400 bytes at 0x... on GPU 0", and the like.
  std::string describe(uint64_t address) const;

  uint64_t used(int device) const { return usage_[device].now; }
  uint64_t peak(int device) const { return usage_[device].peak; }

  bool may_access(int device, const Allocation& allocation) const;
  // False if it was already allowed.
  bool allow_peer(int device, int peer);

  // A kernel's end orders everything that it did.
  void forget_accesses();
  void note_accessed(Region& region);

 private:
  struct Usage {
    uint64_t now = 0, peak = 0;
    uint32_t peers = 0;
  };

  uint64_t arena_, next_;
  std::map<uint64_t, Allocation> by_address_;
  std::vector<Usage> usage_;
  std::vector<Region*> accessed_;
};

Allocations& allocations();

}  // namespace gpusim

// Running a kernel.
#pragma once

#include "tests/gpusim/machine/kernel.hpp"

namespace gpusim {

struct Dim3 {
  uint32_t x = 1, y = 1, z = 1;

  uint64_t count() const { return uint64_t{x} * y * z; }
  uint32_t operator[](int axis) const { return axis == 0 ? x : axis == 1 ? y : z; }
  Dim3 position(uint64_t index) const {
    return {static_cast<uint32_t>(index % x), static_cast<uint32_t>(index / x % y),
            static_cast<uint32_t>(index / x / y)};
  }
  bool operator==(const Dim3&) const = default;
};

// Already checked against the device's limits.
struct Launch {
  const Kernel* kernel;
  int device;
  Dim3 grid, block, cluster;
  uint32_t dynamic_shared_bytes;
  int registers;             // a thread
  uint64_t resident_blocks;  // how many the device holds at once
  std::vector<std::byte> parameters;

  Dim3 clusters() const { return {grid.x / cluster.x, grid.y / cluster.y, grid.z / cluster.z}; }
};

// Returns 0, or the error that hardware is known to give. Any other fault ends the process.
int run(const Launch& launch);

}  // namespace gpusim

// The kernels and variables that a program registers when it loads.
#pragma once

#include <memory>

#include "tests/gpusim/machine/kernel.hpp"

namespace gpusim {

// A kernel as loaded on one device.
struct Function {
  std::unique_ptr<Kernel> kernel;
  int registers, ptx_architecture;
  int max_dynamic_shared;
  bool allows_large_clusters = false;
  bool has_been_launched = false;
};

// By the address of its host stub, on the current device.
Function& find_function(const void* stub);
std::byte* find_variable(const void* symbol);

}  // namespace gpusim

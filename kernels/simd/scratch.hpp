#pragma once

#include "runtime/plan.hpp"

namespace ht {

// One thread's arrays in a workspace.
struct Scratch {
  std::byte* workspace;
  int thread;
  float* operator[](const Slot<float>& slot) const { return slot.in(workspace, thread); }
};

}  // namespace ht

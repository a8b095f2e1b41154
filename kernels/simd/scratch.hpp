#pragma once

#include "runtime/cpu.hpp"
#include "runtime/plan.hpp"

namespace ht {

// A copy for each thread, with a gap after it. A core's prefetcher runs on past the end of an
// array, and would take lines that the next core is writing: on Zen 3, that made attention up
// to 1.8 times as slow.
inline Slot<float> reserve_each(WorkspaceLayout& layout, int64_t floats, const Cpu& cpu) {
  constexpr int64_t kWidestGap = 8192;
  const int64_t gap = cpu.threads > 1 ? std::min(2 * floats, kWidestGap) : 0;
  return layout.reserve(floats + gap, cpu.threads);
}

// One thread's arrays in a workspace.
struct Scratch {
  std::byte* workspace;
  int thread;
  float* operator[](const Slot<float>& slot) const { return slot.in(workspace, thread); }
};

}  // namespace ht

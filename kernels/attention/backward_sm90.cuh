// What the three kernels of Hopper's attention backward agree on.
#pragma once

#include "kernels/attention/tiles_sm90.cuh"

namespace ht::cuda::sm90 {

constexpr int kTileKeys = 128;
constexpr int kStepSums = 2 * 64 * 64;  // of dq

// How the main loop's queries come, for one head dim.
struct Steps {
  int queries;
  // Products with both operands in shared memory leave loads almost no bandwidth. So, where there
  // is room, lse and delta are subtracted by one more step of the products: each is negated and
  // split into four bf16 terms, which a row of ones picks out. Otherwise they are loaded as fp32.
  bool statistics_in_products;

  HT_BOTH constexpr Steps(int dim, bool masked)
      : queries(kStepSums / dim), statistics_in_products(dim == 128 && !masked) {}
  HT_BOTH constexpr int statistics_bytes() const {
    return (statistics_in_products ? 16 : 8) * queries;
  }
};

// The arrays have an entry for each step of each head.
struct StepMemory {
  float* dq_sums;  // kStepSums each, in accumulator order
  std::byte* statistics;
  int* turns;  // the tile of keys that may add next
  uint32_t* ticket;
};

// Reserves it, writes the statistics and resets the counters.
StepMemory prepare_steps(Launcher& on, const AttentionBackward& op, Steps steps);
// Scales the sums and rounds them into dq.
void finish_dq(Launcher& on, const AttentionBackward& op, Steps steps, const float* sums);

}  // namespace ht::cuda::sm90

// How far a run has come: with its tensors, all that a restart needs.
#pragma once

#include <algorithm>
#include <cstdint>

namespace train {

// In fp16, the loss is multiplied by this so that small gradients survive. It halves when one
// overflows, and doubles after `interval` steps in which none did.
struct LossScale {
  static constexpr double kLargest = 0x1p40;

  double value = 1;
  int64_t steady_steps = 0;

  void adapt(bool overflowed, int64_t interval) {
    if (overflowed)
      *this = {value / 2};
    else if (++steady_steps >= interval)
      *this = {std::min(2 * value, kLargest)};
  }
};

struct Progress {
  int64_t step = 0;
  int64_t examples_seen = 0;
  int64_t updates = 0;  // the steps that did not overflow
  LossScale loss_scale;
};

}  // namespace train

#pragma once

#include <algorithm>
#include <chrono>

namespace ht {

// A time limit that counts only time in which this process was running, so that a job which is
// suspended as a whole (Ctrl-Z, a paused VM) does not blame its ranks when it wakes.
class Patience {
 public:
  explicit Patience(double seconds, double longest_gap = 0.5)
      : seconds_(seconds), longest_gap_(longest_gap) {}

  void renew() { *this = Patience(seconds_, longest_gap_); }
  double waited() const { return waited_; }

  // The time between two calls counts up to the longest gap.
  bool exhausted() {
    const Clock::time_point now = Clock::now();
    waited_ += std::min(std::chrono::duration<double>(now - last_).count(), longest_gap_);
    last_ = now;
    return waited_ > seconds_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  double seconds_, longest_gap_;
  double waited_ = 0;
  Clock::time_point last_ = Clock::now();
};

}  // namespace ht

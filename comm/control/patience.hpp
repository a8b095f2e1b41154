#pragma once

#include <algorithm>
#include <chrono>

namespace ht {

// A time limit that counts only time in which this process was running, so that a job which is
// suspended as a whole (Ctrl-Z, a paused VM) does not blame its ranks when it wakes.
class Patience {
 public:
  explicit Patience(double seconds) : seconds_(seconds) {}

  void renew() { *this = Patience(seconds_); }
  double waited() const { return waited_; }

  // Call at least every quarter second.
  bool exhausted() {
    constexpr double kLongestGap = 0.5;
    const Clock::time_point now = Clock::now();
    waited_ += std::min(std::chrono::duration<double>(now - last_).count(), kLongestGap);
    last_ = now;
    return waited_ > seconds_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  double seconds_;
  double waited_ = 0;
  Clock::time_point last_ = Clock::now();
};

}  // namespace ht

// What the user sees, on standard error.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "train/base/error.hpp"

namespace train {

// Writes a whole line at once, in place of any progress bar, so that ranks do not interleave.
void print_line(const std::string& line);

template <class... Parts>
void say(const Parts&... parts) {
  print_line(concat(parts...));
}

// Whether $HALOTILE_LOG asks for a line a kernel.
bool logs_kernels();

std::string fixed(double value, int decimals);
std::string duration_text(double seconds);  // as 1:05 or 2:01:05

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// Redraws itself on a terminal. In a log, it adds a line every ten seconds.
class ProgressBar {
 public:
  ProgressBar(std::string title, int64_t done, int64_t total, bool visible);
  // On a terminal, `more` has a line of its own.
  void update(int64_t done, const std::string& details = "", const std::string& more = "");

 private:
  std::string title_;
  int64_t first_, total_;
  bool visible_;
  Stopwatch running_;
  double last_drawn_ = -1;
};

}  // namespace train

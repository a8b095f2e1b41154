// How the simulator says that a program is wrong.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>

namespace gpusim {

constexpr int kFaultStatus = 70;

struct Hex {
  uint64_t value;
};

void append(std::string& to, Hex number);
inline void append(std::string& to, std::string_view piece) { to += piece; }
void append(std::string& to, std::integral auto number) { to += std::to_string(number); }

template <class... Pieces>
std::string text(const Pieces&... pieces) {
  std::string joined;
  (append(joined, pieces), ...);
  return joined;
}

// Thrown from inside a kernel; the scheduler adds where.
struct Fault {
  std::string message;  // "kind: details"
  int lane = -1;        // -1 for the first that is active
  // Not 0 where hardware is known to fail with this CUDA error, which the program then gets.
  int error = 0;
};

template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fault(int lane, Pieces... pieces) {
  throw Fault{text(pieces...), lane};
}

void print_report(const std::string& report);

// Hardware might let the program go on, so no error code would be safe from being ignored.
[[noreturn]] void stop(const std::string& report);

}  // namespace gpusim

#include "tests/gpusim/base/fault.hpp"

#include <charconv>
#include <cstdio>
#include <cstdlib>

namespace gpusim {

void append(std::string& to, Hex number) {
  char digits[16];
  to += "0x";
  to.append(digits, std::to_chars(digits, digits + sizeof digits, number.value, 16).ptr);
}

void print_report(const std::string& report) {
  std::fflush(stdout);
  std::fprintf(stderr, "gpusim: %s\n", report.c_str());
}

void stop(const std::string& report) {
  print_report(report);
  std::_Exit(kFaultStatus);
}

}  // namespace gpusim

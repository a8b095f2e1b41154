#include "runtime/error.hpp"

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <system_error>

namespace ht {

void append(std::string& text, std::string_view part) { text += part; }

void append(std::string& text, double number) {
  char digits[32];
  std::snprintf(digits, sizeof digits, "%g", number);
  text += digits;
}

void append(std::string& text, std::span<const int64_t> shape) {
  text += '[';
  for (size_t i = 0; i < shape.size(); ++i) {
    if (i > 0) text += ',';
    text += std::to_string(shape[i]);
  }
  text += ']';
}

void fail_from_errno(std::string_view action) {
  const int code = errno;
  fail(code == ENOMEM ? HT_OUT_OF_MEMORY : HT_SYSTEM, "could not ", action, ": ",
       std::generic_category().message(code));
}

void require_range(std::string_view name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high)
    refuse(name, " is ", value, ", but must be from ", low, " to ", high);
}

float positive_or(std::string_view name, float given, float otherwise) {
  if (!(given >= 0) || std::isinf(given))
    refuse(name, " is ", given, ", but must be positive and finite");
  return given == 0 ? otherwise : given;
}

}  // namespace ht

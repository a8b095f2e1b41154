// The one exception type of the library, and the way its messages are put together.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "halotile/status.h"

namespace ht {

class Error : public std::runtime_error {
 public:
  Error(ht_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  ht_status status() const { return status_; }

 private:
  ht_status status_;
};

void append(std::string& text, std::string_view part);
void append(std::string& text, double number);
void append(std::string& text, std::span<const int64_t> shape);  // as [2,3]

template <class Integer>
requires std::is_integral_v<Integer>
void append(std::string& text, Integer number) { text += std::to_string(number); }

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold]] void fail(ht_status status, const Parts&... parts) {
  throw Error(status, concat(parts...));
}

template <class... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts&... parts) {
  fail(HT_INVALID_ARGUMENT, parts...);
}

// Reports errno, as "could not <action>: <reason>".
[[noreturn]] void fail_from_errno(std::string_view action);

// Refuses an integer argument outside low..high.
void require_range(std::string_view name, int64_t value, int64_t low, int64_t high);

// A setting that must be positive and finite, or 0 for its default.
float positive_or(std::string_view name, float given, float otherwise);

}  // namespace ht

// Failures that the program explains to its user.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace train {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// One that every rank meets at the same point, so that one report is enough.
class SharedError : public Error {
 public:
  using Error::Error;
};

// A file from a later release. Unlike damage, it must stop a command that would replace it.
class NewerFormat : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Kind = Error, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Kind(concat(parts...));
}

template <class Items>
std::string join(const Items& items, const char* separator = ", ") {
  std::ostringstream text;
  const char* before = "";
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return text.str();
}

}  // namespace train

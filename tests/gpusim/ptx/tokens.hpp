// Cuts PTX into words, strings and single marks.
#pragma once

#include <algorithm>
#include <bit>
#include <cctype>
#include <string>
#include <string_view>

#include "tests/gpusim/base/fault.hpp"

namespace gpusim::ptx {

class Tokens {
 public:
  explicit Tokens(std::string_view source) : rest_(source) { next(); }

  std::string_view peek() const { return token_; }  // empty at the end
  bool at_number() const { return token_ == "-" || (!token_.empty() && std::isdigit(token_[0])); }

  std::string_view next() {
    skip_blanks();
    size_t size = 0;
    if (rest_.starts_with('"')) size = rest_.find('"', 1) + 1;
    while (size < rest_.size() && !rest_.starts_with('"')) {
      if (rest_.substr(size, 2) == "::") size += 2;
      if (!in_word(rest_[size])) break;
      ++size;
    }
    const std::string_view token = token_;
    token_ = rest_.substr(0, std::max<size_t>(size, 1));
    rest_.remove_prefix(token_.size());
    return token;
  }

  bool accept(std::string_view token) { return token_ == token && !next().empty(); }
  void expect(std::string_view token) {
    if (!accept(token)) unexpected();
  }
  [[noreturn]] void unexpected() const {
    stop(text("unsupported: PTX that reads '", token_, rest_.substr(0, rest_.find('\n')), "'"));
  }

  // An integer, or the bits of a float written as 0f3F800000 or 0d3FF0000000000000.
  uint64_t number() {
    if (accept("-")) return -number();
    if (!at_number()) unexpected();
    const std::string digits(next());
    const bool is_float = digits.size() > 2 && std::string_view("fFdD").find(digits[1]) < 4;
    if (digits.find('.') != std::string::npos) return std::bit_cast<uint64_t>(std::stod(digits));
    return is_float ? std::stoull(digits.substr(2), nullptr, 16) : std::stoull(digits, nullptr, 0);
  }

  void skip_line() {
    skip_past("\n");
    next();
  }

  // Skips a prototype up to its semicolon, or a definition up to its closing brace.
  std::string_view skip_definition() {
    size_t size = rest_.find_first_of(";{");
    for (int depth = rest_.at(size) == '{' ? 1 : 0; depth > 0;) {
      size = rest_.find_first_of("{}", size + 1);
      depth += rest_.at(size) == '{' ? 1 : -1;
    }
    const std::string_view whole(token_.data(), token_.size() + size + 1);
    rest_.remove_prefix(size + 1);
    next();
    return whole;
  }

 private:
  static bool in_word(char c) {
    return std::isalnum(c) || c == '_' || c == '.' || c == '%' || c == '$';
  }
  void skip_past(std::string_view mark) {
    const size_t at = rest_.find(mark);
    rest_.remove_prefix(at == std::string_view::npos ? rest_.size() : at + mark.size());
  }
  void skip_blanks() {
    while (true) {
      while (!rest_.empty() && std::isspace(rest_[0])) rest_.remove_prefix(1);
      if (!rest_.starts_with("//") && !rest_.starts_with("/*")) return;
      skip_past(rest_[1] == '/' ? "\n" : "*/");
    }
  }

  std::string_view token_, rest_;
};

}  // namespace gpusim::ptx

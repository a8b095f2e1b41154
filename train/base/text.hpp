#pragma once

#include <cctype>
#include <string>

namespace train {

inline std::string in_lower_case(std::string text) {
  for (char& letter : text)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

inline std::string trimmed(const std::string& text) {
  constexpr const char* kSpace = " \t\n";
  const size_t first = text.find_first_not_of(kSpace);
  return first == std::string::npos ? ""
                                    : text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

}  // namespace train

#include "tests/support/status.hpp"

#include <stdexcept>
#include <string>

namespace ht::test {

void check(ht_status status) {
  if (status != HT_OK)
    throw std::runtime_error("status " + std::to_string(status) + ": " + ht_last_error());
}

testing::AssertionResult failed_with(ht_status expected, ht_status status,
                                     std::initializer_list<std::string_view> phrases) {
  if (status == HT_OK) return testing::AssertionFailure() << "the call succeeded";
  const std::string_view message = ht_last_error();
  if (status != expected)
    return testing::AssertionFailure()
           << "the status is " << status << ", not " << expected << ": " << message;
  for (const std::string_view phrase : phrases)
    if (message.find(phrase) == std::string_view::npos)
      return testing::AssertionFailure() << "'" << phrase << "' is missing from: " << message;
  return testing::AssertionSuccess();
}

}  // namespace ht::test

// Checks on the status of a call.
#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string_view>

#include "halotile/halotile.h"

namespace ht::test {

// Ends the test, with the library's message, unless the call succeeded.
void check(ht_status status);

// Whether the call failed as expected, with every one of `phrases` in its message.
testing::AssertionResult failed_with(ht_status expected, ht_status status,
                                     std::initializer_list<std::string_view> phrases);

inline testing::AssertionResult refused(ht_status status,
                                        std::initializer_list<std::string_view> phrases) {
  return failed_with(HT_INVALID_ARGUMENT, status, phrases);
}

}  // namespace ht::test

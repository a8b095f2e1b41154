// Helpers for calling the C ABI.
#pragma once

#include "halotile/halotile.h"
#include "train/base/error.hpp"

namespace train {

// The library's message without the name of the call, which means nothing to our user.
inline std::string last_reason() {
  const std::string message = ht_last_error();
  return message.substr(message.find(' ') + 1);
}

// A command that has ways to use less memory names them here.
inline std::string memory_advice;

// Throws the library's message.
inline void check(ht_status status) {
  if (status == HT_OUT_OF_MEMORY) fail(last_reason(), memory_advice);
  if (status != HT_OK) fail(ht_last_error());
}

// Fills in struct_size.
template <class Struct>
Struct sized(Struct value) {
  value.struct_size = sizeof value;
  return value;
}

}  // namespace train

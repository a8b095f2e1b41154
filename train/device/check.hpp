// Two helpers for calling the C ABI.
#pragma once

#include "halotile/halotile.h"
#include "train/base/error.hpp"

namespace train {

// Throws the library's message.
inline void check(ht_status status) {
  if (status != HT_OK) fail(ht_last_error());
}

// Fills in struct_size.
template <class Struct>
Struct sized(Struct value) {
  value.struct_size = sizeof value;
  return value;
}

}  // namespace train

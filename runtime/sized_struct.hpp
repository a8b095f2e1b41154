// Reads and writes the ABI's structs, whose size depends on the header that the caller compiled
// against.
#pragma once

#include <algorithm>
#include <cstring>

#include "runtime/error.hpp"

namespace ht {

inline size_t given_struct_size(const void* given, const char* name, size_t own_size) {
  constexpr size_t kLargestSize = 4096;
  if (given == nullptr) refuse(name, " is null, but it is required");
  uint32_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size < sizeof size || size > kLargestSize || size % sizeof size != 0)
    refuse(name, "->struct_size is ", size, "; set it to the size of the struct, ", own_size);
  return size;
}

// Fields that the caller's struct lacks are zero. Fields that ours lacks must be zero.
template <class Struct>
Struct read_struct(const Struct* given, const char* name) {
  const size_t size = given_struct_size(given, name, sizeof(Struct));
  const auto* bytes = reinterpret_cast<const char*>(given);
  for (size_t i = sizeof(Struct); i < size; ++i)
    if (bytes[i] != 0)
      fail(HT_UNSUPPORTED, name, " sets a field at byte ", i, ", but this version knows only ",
           sizeof(Struct), " bytes of it; upgrade halotile");
  Struct result{};
  std::memcpy(&result, bytes, std::min(size, sizeof result));
  return result;
}

template <class Struct>
Struct read_optional_struct(const Struct* given, const char* name) {
  return given == nullptr ? Struct{} : read_struct(given, name);
}

template <class Struct>
void write_struct(Struct value, Struct* given, const char* name) {
  const size_t size = given_struct_size(given, name, sizeof value);
  value.struct_size = static_cast<uint32_t>(std::min(size, sizeof value));
  std::memcpy(given, &value, value.struct_size);
}

}  // namespace ht

// What all entry points share: handles, and the conversion of exceptions into statuses.
#pragma once

#include <new>

#include "halotile/halotile.h"
#include "runtime/error.hpp"
#include "runtime/origin.hpp"
#include "runtime/stream.hpp"

struct ht_stream : ht::Stream {
  using Stream::Stream;
  ht::Origin origin;
};

namespace ht {

// Keeps the message for ht_last_error(). Allocates nothing, so it can report a failed allocation.
ht_status report(const char* entry, ht_status status, const char* message) noexcept;

template <class Body>
ht_status guard(const char* entry, const Body& body) noexcept {
  try {
    body();
    return HT_OK;
  } catch (const Error& error) {
    return report(entry, error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return report(entry, HT_OUT_OF_MEMORY, "host memory is exhausted");
  } catch (const std::exception& error) {
    return report(entry, HT_INTERNAL, error.what());
  } catch (...) {
    return report(entry, HT_INTERNAL, "a callback threw an exception, but it must return");
  }
}

template <class Pointee>
bool is_inherited(const Pointee* pointer) {
  if constexpr (requires { pointer->origin; })
    return pointer != nullptr && pointer->origin.is_inherited();
  return false;
}

template <class Pointee>
Pointee* optional(Pointee* pointer, const char* name) {
  if (is_inherited(pointer))
    refuse(name, " was made before fork(), and belongs to the parent; make one in this process");
  return pointer;
}

template <class Pointee>
Pointee& required(Pointee* pointer, const char* name) {
  if (pointer == nullptr) refuse(name, " is null, but it is required");
  return *optional(pointer, name);
}

// An inherited handle is left alone: its destructor would wait for threads that are not there.
template <class Handle>
ht_status destroy(const char* entry, Handle* handle) {
  return guard(entry, [&] {
    if (!is_inherited(handle)) delete handle;
  });
}

}  // namespace ht

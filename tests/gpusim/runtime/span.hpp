// Memory that a call is given, checked against its allocation.
#pragma once

#include "tests/gpusim/base/fault.hpp"
#include "tests/gpusim/memory/allocations.hpp"

namespace gpusim {

// Look it up again when the work runs, as it may have been freed by then.
struct Span {
  Span(const void* pointer, uint64_t bytes, const char* what)
      : address(reinterpret_cast<uint64_t>(pointer)), allocation(allocations().find(address)) {
    const bool fits = allocation != nullptr ? allocation->holds(address, bytes)
                                            : !allocations().is_device_address(address);
    if (!fits)
      stop(text("out of range: ", what, " of ", bytes, " bytes at ",
                allocations().describe(address)));
    data = static_cast<std::byte*>(const_cast<void*>(pointer));
    if (!on_device()) return;
    region = allocation->region.get();
    offset = address - allocation->address;
    data = region != nullptr ? region->data() + offset : nullptr;
  }

  bool on_device() const { return allocation != nullptr && allocation->device != kHost; }
  bool is_pageable() const { return allocation == nullptr; }

  uint64_t address, offset = 0;
  Allocation* allocation;
  Region* region = nullptr;  // of device memory
  std::byte* data;           // null for device memory in a dry run
};

}  // namespace gpusim

#include "tests/gpusim/machine/dry_run.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "tests/gpusim/machine/report.hpp"
#include "tests/gpusim/memory/allocations.hpp"

namespace gpusim {
namespace {

// Null, and null plus an offset, are not: they stand for an absent tensor.
bool is_mapped(uint64_t address) {
  const uint64_t page = address - address % getpagesize();
  unsigned char resident = 0;
  return mincore(reinterpret_cast<void*>(page), 1, &resident) == 0;  // NOLINT(*-int-to-ptr)
}

bool is_whole_argument(const Kernel& kernel, uint32_t offset) {
  for (size_t i = 0; i < kernel.parameter_offsets.size(); ++i)
    if (kernel.parameter_offsets[i] == offset) return kernel.function.parameters[i].bytes == 8;
  return false;
}

// The kind of fault, or null. A pointer that is shifted for a halo, or that marks an end, may lie
// outside its allocation. So only an argument by itself is held to that, and only to the end.
const char* judge(const Launch& launch, uint32_t offset, uint64_t address, bool is_pointer) {
  if (const Allocation* inside = allocations().find(address, true)) {
    if (inside->freed) return "out of range";
    return allocations().may_access(launch.device, *inside) ? nullptr : "wrong device";
  }
  if (allocations().find(address - 1) != nullptr) return nullptr;
  if (!allocations().is_device_address(address))
    return is_pointer && is_mapped(address) ? "out of range" : nullptr;
  const Allocation* near = allocations().nearest(address);
  const bool past_end = near != nullptr && address > near->address;
  return past_end && is_whole_argument(*launch.kernel, offset) ? "out of range" : nullptr;
}

}  // namespace

void check_pointers(const Launch& launch) {
  for (const auto& [offset, is_pointer] : launch.kernel->wide_parameter_loads) {
    const auto address = load<uint64_t>(&launch.parameters[offset]);
    if (const char* kind = judge(launch, offset, address, is_pointer))
      stop(text(kind, ": a kernel on GPU ", launch.device, " is given ",
                allocations().describe(address), "\n  in kernel ", kernel_name(*launch.kernel)));
  }
}

}  // namespace gpusim

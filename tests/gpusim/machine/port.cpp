#include "tests/gpusim/machine/port.hpp"

namespace gpusim {
namespace {

Space space_of(Space named, uint64_t address) {
  if (named != Space::generic) return named;
  for (const Space space : {Space::cluster_shared, Space::local, Space::parameter})
    if (address >> kWindowShift == window(space) >> kWindowShift) return space;
  return Space::global;
}

bool is_shared(Space space) { return space == Space::shared || space == Space::cluster_shared; }

}  // namespace

std::byte* Port::find_private(int lane, uint64_t address, uint32_t bytes, uint32_t needed,
                              uint32_t written) const {
  const Space space = space_of(space_, address);
  if (space < Space::local) return nullptr;
  const uint64_t offset = address - (space_ == Space::generic ? window(space) : 0);
  const bool local = space == Space::local;
  const uint64_t size = local ? warp_.grid.kernel.local_bytes : warp_.grid.kernel.parameter_bytes;
  if (offset >= size || bytes > size - offset)
    fault(lane, "out of range: byte ", static_cast<int64_t>(offset), " of ", size, " bytes of ",
          local ? "local memory" : "parameters");
  if (address % std::min(bytes, 16U) != 0) misaligned(lane, address, bytes);
  if (!local) return const_cast<std::byte*>(&warp_.grid.launch.parameters[offset]);
  const uint64_t first = lane * size + offset;
  for (const int byte : Lanes{needed})
    if (!warp_.local_written[first + byte]) unwritten(lane, address + byte);
  for (const int byte : Lanes{written}) warp_.local_written[first + byte] = true;
  return &warp_.local_memory[first];
}

void Port::enter_region(int lane, uint64_t address, uint32_t bytes) {
  if (is_shared(space_of(space_, address))) return enter_shared(lane, address, bytes);
  const Allocation* allocation = allocations().find(address);
  if (allocation == nullptr || !allocation->holds(address, bytes))
    fault(lane, "out of range: ", bytes, " bytes at ", describe(address));
  const int device = warp_.grid.launch.device;
  if (!allocations().may_access(device, *allocation))
    fault(lane, "wrong device: a kernel on GPU ", device, " accesses ", describe(address));
  region_ = allocation->region.get();
  block_ = nullptr;
  origin_ = allocation->region_address();
  first_ = allocation->address;
  end_ = first_ + allocation->bytes;
  allocations().note_accessed(*region_);
}

void Port::enter_shared(int lane, uint64_t address, uint32_t bytes) {
  uint64_t rank = (address - (space_ == Space::generic ? window(Space::shared) : 0)) >> kRankShift;
  if (space_ == Space::shared && rank == 0) rank = warp_.block.rank;
  const bool reachable =
      space_ == Space::shared ? rank == warp_.block.rank : rank < warp_.cluster.blocks.size();
  if (!reachable)
    fault(lane, "out of range: the shared address ", Hex{address}, " is in no block within reach");
  block_ = &warp_.cluster.blocks[rank];
  if (block_->alive_warps == 0)
    fault(lane, "out of range: the shared memory of the cluster's block ", rank,
          ", which has exited");
  region_ = &block_->shared;
  origin_ = first_ = (address & ~uint64_t{kOffsetMask}) + kSharedStart;
  end_ = first_ + region_->size();
  if (address < first_ || address + bytes > end_)
    fault(lane, "out of range: ", bytes, " bytes at ", describe(address));
}

std::string Port::describe(uint64_t address) const {
  const Space space = space_of(space_, address);
  if (space >= Space::local) return text("byte ", address & kOffsetMask, " of the thread's memory");
  if (!is_shared(space)) return allocations().describe(address);
  return text("byte ", static_cast<int64_t>(address & kOffsetMask) - kSharedStart, " of ",
              warp_.block.shared.size(), " bytes of shared memory");
}

void Port::misaligned(int lane, uint64_t address, uint32_t alignment) const {
  fault(lane, "misaligned: an address that must be a multiple of ", alignment, " is ",
        describe(address));
}

void Port::unwritten(int lane, uint64_t address) const {
  fault(lane, "unwritten memory: a read of ", describe(address), ", which nothing wrote");
}

void Port::count(const Address& address, Mask lanes, uint32_t bytes, bool writes) const {
  if (!warp_.grid.counts_accesses) return;
  Addresses at{};
  Mask shared = 0, global = 0;
  for (const int lane : Lanes{lanes}) {
    const Space space = space_of(space_, at[lane] = address.of(warp_, lane));
    if (is_shared(space)) shared |= 1U << lane;
    if (space == Space::global) global |= 1U << lane;
  }
  warp_.grid.counters.count_global(at, global, bytes, writes);
  if (shared != 0) warp_.grid.counters.count_shared(at, shared, bytes, warp_.statement);
}

}  // namespace gpusim

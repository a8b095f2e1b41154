// One instruction's way into memory: from addresses to checked places.
#pragma once

#include "tests/gpusim/machine/state.hpp"
#include "tests/gpusim/memory/allocations.hpp"

namespace gpusim {

enum class Space : uint8_t { generic, global, shared, cluster_shared, local, parameter };

// Where each space shows among generic addresses. No host pointer has these top bits.
constexpr int kWindowShift = 56;
constexpr uint64_t window(Space space) {
  if (space == Space::cluster_shared) space = Space::shared;
  return space <= Space::global ? 0 : uint64_t{static_cast<uint8_t>(space)} << kWindowShift;
}

// [base + offset]
struct Address {
  Space space;
  Value base;
  int64_t offset = 0;
  bool names_shared_variable = false;  // so it lacks the block's rank

  uint64_t of(const Warp& warp, int lane) const {
    const uint64_t rank = names_shared_variable ? warp.block.rank << kRankShift : 0;
    const uint64_t sum = warp.get(base, lane) + offset + rank;
    return base.wide ? sum : static_cast<uint32_t>(sum);
  }
};

class Port {
 public:
  Port(Warp& warp, Space space) : warp_(warp), space_(space) {}

  // Local memory and parameters are a thread's own, and have no region. Null for any other.
  const std::byte* read_private(int lane, uint64_t address, uint32_t bytes, uint32_t needed) const {
    return may_be_private() ? find_private(lane, address, bytes, needed, 0) : nullptr;
  }
  std::byte* write_private(int lane, uint64_t address, uint32_t bytes) const {
    return may_be_private() ? find_private(lane, address, bytes, 0, (1U << bytes) - 1) : nullptr;
  }

  Place find(int lane, uint64_t address, uint32_t bytes, uint32_t alignment) {
    if ((address & (alignment - 1)) != 0) misaligned(lane, address, alignment);
    if (address < first_ || bytes > end_ - first_ || address > end_ - bytes) [[unlikely]]
      enter_region(lane, address, bytes);
    return {region_, address - origin_};
  }

  // `needed` has a bit for each byte whose value is used.
  Place read(const Accessor& by, uint64_t address, uint32_t bytes, uint32_t needed = ~0U) {
    const Place place = find(by.lane(), address, bytes, std::bit_ceil(bytes));
    place.region->read(place.offset, bytes, by);
    require_written(by.lane(), address, place, bytes, needed);
    return place;
  }

  void require_written(int lane, uint64_t address, Place place, uint32_t bytes,
                       uint32_t needed = ~0U) const {
    const uint32_t missing =
        needed & ((1U << bytes) - 1) & ~place.region->written_from(place.offset);
    if (missing != 0) unwritten(lane, address + first_lane(missing));
  }

  Place write(const Accessor& by, uint64_t address, uint32_t bytes) {
    const Place place = find(by.lane(), address, bytes, bytes);
    place.region->write(place.offset, bytes, by);
    return place;
  }

  // The block whose shared memory the latest place is in, or null.
  Block* block() const { return block_; }
  void count(const Address& address, Mask lanes, uint32_t bytes, bool writes) const;

 private:
  bool may_be_private() const { return space_ == Space::generic || space_ >= Space::local; }
  std::byte* find_private(int lane, uint64_t address, uint32_t bytes, uint32_t needed,
                          uint32_t written) const;
  void enter_region(int lane, uint64_t address, uint32_t bytes);
  void enter_shared(int lane, uint64_t address, uint32_t bytes);
  [[noreturn]] void misaligned(int lane, uint64_t address, uint32_t alignment) const;
  [[noreturn]] void unwritten(int lane, uint64_t address) const;
  std::string describe(uint64_t address) const;

  Warp& warp_;
  Space space_;
  Region* region_ = nullptr;
  Block* block_ = nullptr;
  uint64_t origin_ = 0, first_ = 0, end_ = 0;  // the region's addresses
};

}  // namespace gpusim

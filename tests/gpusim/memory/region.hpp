// An allocation, or a block's shared memory: its bytes, which of them have been written, and who
// touched each last.
#pragma once

#include <cstdlib>

#include "tests/gpusim/memory/knowledge.hpp"

namespace gpusim {

// Two atomic accesses do not race if each one's scope includes the other.
enum class Atomicity : uint8_t { none, cluster, device };

// The time of an asynchronous access that has begun and not ended. Nothing is ordered after it.
constexpr uint32_t kInFlight = ~0U;

struct Access {
  uint32_t time;  // 0 if there was none
  uint32_t cluster : 28;
  Atomicity atomicity : 2;
  bool fetches : 1;  // an atomic update whose result is used
  bool async_proxy : 1;
  uint32_t agent : 14;
  uint32_t statement : 18;
};

// An access about to be made.
struct Accessor {
  Access access;
  uint32_t warp_agent;  // what a warp does as one precedes whatever its threads do next
  uint32_t thread_agent;
  const Knowledge* knows;

  int lane() const { return static_cast<int>(thread_agent + kLanes - warp_agent); }
  bool follows(const Access& earlier, const Clock& clock) const {
    return earlier.time == 0 || clock.covers(earlier.cluster, earlier.agent, earlier.time);
  }
  bool follows(const Access& earlier) const {
    const bool mine = earlier.cluster == access.cluster && earlier.time != kInFlight &&
                      (earlier.agent == thread_agent || earlier.agent == warp_agent);
    return mine || follows(earlier, knows->seen);
  }
};

// Thrown in place of a Fault, for the scheduler to describe both sides.
struct Race {
  enum Kind { kUnordered, kUnfenced } kind;
  const class Region* region;
  uint64_t offset;
  int lane;
  Access earlier;
  bool now_writes, earlier_wrote;
};

class Region {
 public:
  Region(uint64_t bytes, bool shared);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  uint64_t size() const { return size_; }
  bool is_shared() const { return shared_; }
  std::byte* data() const { return data_; }

  // A kernel's accesses. None crosses a multiple of 16 bytes.
  void read(uint64_t offset, uint32_t bytes, const Accessor& by);
  void write(uint64_t offset, uint32_t bytes, const Accessor& by);
  // Gives an access that is in flight, begun by `ended.agent`, its end.
  void end(uint64_t offset, uint32_t bytes, const Access& ended);
  // Bit i is set if byte offset + i has been written, up to the next multiple of 16.
  uint32_t written_from(uint64_t offset) const { return written_[offset / 16] >> offset % 16; }

  void set_written(uint64_t offset, uint64_t bytes, bool written = true);
  // The offset of the first byte of the range whose state is not `written`, or the range's end.
  uint64_t run_end(uint64_t offset, uint64_t bytes, bool written) const;
  void forget_accesses();

 private:
  // Two reads are kept, from different warps where possible. Atomic writes need no order among
  // themselves, so the last one has a `rival`: the farthest earlier one that it does not follow.
  struct Cell {
    Access write, reads[2], rival;
  };
  // Cells cover 16 bytes each, until a narrower access splits all of the page's.
  struct Page {
    int cell_shift;
    Cell* cells;
  };
  static constexpr uint64_t kPageBytes = 512;

  template <class Visit>
  void visit_cells(uint64_t offset, uint32_t bytes, const Visit& visit);
  void refine(Page& page, int cell_shift);
  void check_write(const Access& last, uint64_t offset, const Accessor& by, bool writes) const;
  void check_writes(const Cell& cell, uint64_t offset, const Accessor& by, bool writes) const;

  uint64_t size_;
  bool shared_;
  std::byte* data_;
  uint16_t* written_;
  Page* pages_;
  std::vector<Page*> used_pages_;
};

}  // namespace gpusim

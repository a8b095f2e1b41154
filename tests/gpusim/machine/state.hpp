// A running grid: its resident clusters, their blocks and their warps.
#pragma once

#include <deque>
#include <unordered_map>

#include "tests/gpusim/base/fault.hpp"
#include "tests/gpusim/machine/counters.hpp"
#include "tests/gpusim/machine/launch.hpp"
#include "tests/gpusim/machine/warp_order.hpp"

namespace gpusim {

struct Block;
struct Cluster;
struct Grid;

// A shared address is the block's rank in its cluster, over an offset that starts at kSharedStart.
constexpr uint32_t kSharedStart = 0x400, kRankShift = 24, kOffsetMask = (1U << kRankShift) - 1;
constexpr int kGroupWarps = 4;

// Some bytes of a region, within one multiple of 16.
struct Place {
  Region* region;
  uint64_t offset;
  std::byte* data() const { return region->data() + offset; }
};

// One thread's copies that have begun and not ended, in commit groups.
template <class Copy>
struct CopyGroups {
  struct Entry {
    int lane;
    uint32_t group;
    Copy copy;
  };
  std::vector<Entry> entries;
  std::array<uint32_t, kLanes> committed{};

  void add(int lane, Copy copy) { entries.push_back({lane, committed[lane], std::move(copy)}); }
  void commit(Mask lanes) {
    for (const int lane : Lanes{lanes}) ++committed[lane];
  }
  bool is_due(const Entry& entry, Mask lanes, uint64_t may_remain) const {
    return has(lanes, entry.lane) && entry.group + may_remain < committed[entry.lane];
  }
};

// A cp.async: `bytes` of which the first `source_bytes` come from `from`, and the rest are zeros.
struct SmallCopy {
  Place to, from;
  uint32_t bytes, source_bytes, statement;
  uint64_t serial;
};

// A bulk copy or reduction from shared to global memory.
struct BulkStore {
  struct Chunk {
    Place to, from;
    std::array<std::byte, 16> data;
  };
  std::vector<Chunk> chunks;
  std::function<void(std::byte* to, const std::byte* from)> combine;  // empty for a copy
  uint32_t statement;
  bool source_read = false;

  void write() const;
};

// wgmma's bookkeeping. Operations are numbered from 1 in each warp.
struct MatrixState {
  struct Slot {
    uint32_t result_of = 0;
    uint32_t written_after = 0, read_after = 0;  // 1 + the fences before an ordinary access
  };
  std::vector<Slot> slots;
  std::vector<uint32_t> groups;  // the last operation of each
  uint32_t issued = 0, finished = 0, fences = 0;
};

class Warp {
 public:
  Warp(Block& block, int index);

  const uint32_t* read(const Value& value) const {
    return value.constant != nullptr ? value.constant : &registers_[value.slot * kLanes];
  }
  uint32_t* write(const Value& value) { return &registers_[value.slot * kLanes]; }
  uint64_t get(const Value& value, int lane) const {
    const uint32_t* words = read(value) + lane;
    return words[0] | (value.wide ? uint64_t{words[kLanes]} << 32 : 0);
  }
  void set(const Value& value, int lane, uint64_t bits) {
    write(value)[lane] = bits;
    if (value.wide) write(value)[kLanes + lane] = bits >> 32;
  }
  Mask true_lanes(const Value& predicate) const;

  // Runs up to `budget` instructions. False if it could run none.
  bool run(int budget);
  // From an instruction: it cannot finish yet, and is to be tried again when something changes.
  void block_here() { pause_ = Pause::before; }
  // From an instruction that may be part of a spin loop. `digest` sums up the addresses and
  // values that it saw. If it has seen them before, with nothing written since, others get a turn.
  void poll(uint64_t digest);
  Accessor accessor(int lane) const { return order.accessor(lane, statement); }

  Block& block;
  Cluster& cluster;
  Grid& grid;
  const int index;
  Mask alive;
  uint32_t statement = 0;  // being run
  Mask active = 0;
  WarpOrder order;
  std::vector<std::byte> local_memory;
  std::vector<bool> local_written;

  // At a block barrier: whether it waits, and once that has ended, how many voted true, of how
  // many.
  struct Arrival {
    bool waiting = false, passed = false;
    uint32_t votes = 0, voters = 0;
  } arrival;
  uint32_t cluster_arrivals = 0, cluster_waits = 0;
  int register_count;
  uint64_t copies_begun = 0;
  CopyGroups<SmallCopy> small_copies;
  CopyGroups<BulkStore> bulk_stores;
  MatrixState matrix;

 private:
  // Lanes that stand at one statement.
  struct Path {
    uint32_t statement;
    Mask lanes;
    Mask awaited = 0;      // other lanes that must come here first
    uint64_t idle_at = 0;  // the count of changes at which it last could not go on
  };
  enum class Pause : uint8_t { none, before, after };

  Path* choose_path();
  void follow(Path& path, int& budget);
  bool gather(const Instruction& instruction, Path& path);
  void exit(Mask lanes);
  void watch_registers(const Instruction& instruction);

  std::vector<uint32_t> registers_;
  std::vector<Path> paths_;
  Pause pause_ = Pause::none;
  std::vector<uint64_t> polls_;
  uint64_t polled_at_ = 0;
};

// bar.sync's.
struct NamedBarrier {
  Mask arrived = 0, waiting = 0;  // warps
  uint32_t expected = 0;          // 0 for all that are alive
  uint32_t statement = 0, votes = 0, voters = 0;
  Knowledge released;
};

struct Mbarrier {
  int64_t expected, pending, bytes = 0;
  uint32_t phase = 0;
  uint32_t agent, copies = 0;  // of the copies that complete on it
  Access init;
  bool init_fenced = false;
  Knowledge this_phase, past_phases;
};

struct Block {
  Block(Cluster& cluster, uint32_t rank, Dim3 index);

  // Lets the waiting warps go if all have arrived.
  void try_to_pass(NamedBarrier& barrier);
  void on_warp_exit(Warp& warp);

  Cluster& cluster;
  const uint32_t rank;
  const Dim3 index;
  Region shared;
  std::deque<Warp> warps;
  Mask alive_warps = 0;
  std::array<NamedBarrier, 16> barriers;
  std::map<uint64_t, Mbarrier> mbarriers;  // by offset
  int free_registers = 0;                  // given up by setmaxnreg, for one lane of each warp
};

// Work that goes on apart from the thread that began it, and ends by way of an mbarrier.
struct Background {
  Warp* warp;
  int lane;
  uint32_t statement;
  std::function<void()> finish;
};

struct Cluster {
  Cluster(Grid& grid, uint64_t index);

  // Spin loops wait for writes; blocked instructions wait for any change.
  uint64_t writes() const;
  uint64_t changes() const { return writes() + own_changes; }
  void try_to_pass_barrier();
  uint32_t warpgroup_agent(const Warp& warp) const;

  Grid& grid;
  const uint64_t index;
  const uint32_t number;  // in clocks
  std::deque<Block> blocks;
  std::vector<Warp*> running;
  std::vector<Background> background;
  uint64_t own_writes = 0, own_changes = 1, idle_at = 0;
  uint32_t next_agent;
  uint32_t barrier_phase = 0;
  Knowledge barrier_arrivals, barrier_passed;
};

struct Grid {
  explicit Grid(const Launch& launch) : launch(launch), kernel(*launch.kernel) {}

  uint32_t warps_per_block() const { return (launch.block.count() + kLanes - 1) / kLanes; }

  const Launch& launch;
  const Kernel& kernel;
  Warp* current = nullptr;        // the one that a fault is blamed on
  std::vector<uint64_t> started;  // cluster indices, by number - 1
  uint64_t global_writes = 0;     // atomic ones
  uint64_t last_exit = 0;         // the count of instructions when a warp last exited
  std::unordered_map<const std::byte*, Released> released;
  bool counts_accesses = false;
  Counters counters;
};

inline uint64_t Cluster::writes() const { return own_writes + grid.global_writes; }

}  // namespace gpusim

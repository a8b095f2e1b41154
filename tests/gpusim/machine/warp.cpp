// A warp's lanes run each instruction together until a branch parts them.
#include <algorithm>
#include <utility>

#include "tests/gpusim/machine/state.hpp"

namespace gpusim {

Warp::Warp(Block& block, int index)
    : block(block),
      cluster(block.cluster),
      grid(cluster.grid),
      index(index),
      alive(kAllLanes >> std::max<int64_t>(0, (index + 1) * kLanes - grid.launch.block.count())),
      order(cluster.number, (block.rank * grid.warps_per_block() + index) * kAgentsPerWarp),
      local_memory(grid.kernel.local_bytes * kLanes),
      local_written(local_memory.size()),
      register_count(static_cast<int>(round_up(grid.launch.registers, 8))),
      registers_(grid.kernel.slots * kLanes),
      paths_{{0, alive}} {
  if (grid.kernel.has_wgmma) matrix.slots.resize(grid.kernel.slots);
}

Mask Warp::true_lanes(const Value& predicate) const {
  const uint32_t* words = read(predicate);
  Mask mask = 0;
#pragma GCC unroll 1
  for (uint32_t lane = 0; lane < kLanes; ++lane) mask |= (words[lane] & 1) << lane;
  return predicate.negated ? ~mask : mask;
}

void Warp::poll(uint64_t digest) {
  constexpr size_t kRemembered = 16;
  if (std::exchange(polled_at_, cluster.writes()) != cluster.writes()) polls_.clear();
  const uint64_t seen = digest * 0x9e3779b97f4a7c15 + statement;
  if (std::ranges::find(polls_, seen) != polls_.end()) {
    pause_ = Pause::after;
    return;
  }
  if (polls_.size() == kRemembered) polls_.erase(polls_.begin());
  polls_.push_back(seen);
}

bool Warp::run(int budget) {
  const int before = budget;
  for (Path* path = nullptr; budget > 0 && (path = choose_path()) != nullptr;)
    follow(*path, budget);
  grid.counters.instructions += before - budget;
  return budget != before;
}

Warp::Path* Warp::choose_path() {
  const std::vector<Instruction>& code = grid.kernel.code;
  if (paths_.size() > 1 || alive == 0) {
    std::ranges::sort(paths_, {}, [&](const Path& path) { return code[path.statement].rank; });
    size_t kept = 0;
    for (const Path& path : paths_) {
      if (path.lanes == 0) continue;
      if (kept > 0 && paths_[kept - 1].statement == path.statement)
        paths_[kept - 1] = {path.statement, paths_[kept - 1].lanes | path.lanes};
      else
        paths_[kept++] = path;
    }
    paths_.resize(kept);
  }
  bool all_await_lanes = !paths_.empty();
  for (Path& path : paths_) {
    if ((path.awaited & alive) != 0) continue;
    if (path.idle_at != cluster.changes()) return &path;
    all_await_lanes = false;
  }
  if (!all_await_lanes) return nullptr;
  statement = paths_[0].statement;
  fault(first_lane(paths_[0].lanes), "divergent barrier: lanes ", Hex{paths_[0].lanes},
        " wait here for lanes ", Hex{paths_[0].awaited & alive}, ", which wait elsewhere");
}

// False if the instruction must wait for more lanes.
bool Warp::gather(const Instruction& instruction, Path& path) {
  Mask members = 0;
  const uint32_t* masks = read(*instruction.members);
  for (const int lane : Lanes{active}) {
    if (!has(masks[lane], lane))
      fault(lane, "divergent barrier: the lane is not in its own mask, ", Hex{masks[lane]});
    members |= masks[lane];
  }
  path.awaited = members & alive & ~active;
  if (path.awaited == 0) return true;
  const Path passing{path.statement + 1, path.lanes & ~active};
  path.lanes = active;
  paths_.push_back(passing);
  return false;
}

// Returns when the path ends, waits, parts or may have met another.
void Warp::follow(Path& path, int& budget) {
  const Kernel& kernel = grid.kernel;
  const bool diverged = paths_.size() > 1;
  const uint32_t next_rank = &path == &paths_.back() ? ~0U : kernel.code[(&path)[1].statement].rank;
  for (path.awaited = 0; budget > 0 && kernel.code[path.statement].rank < next_rank;) {
    statement = path.statement;
    const Instruction& instruction = kernel.code[statement];
    active = instruction.guard ? path.lanes & true_lanes(*instruction.guard) : path.lanes;
    --budget;
    if (active == 0) {
      ++path.statement;
    } else if (instruction.kind == Instruction::kPlain) {
      if (instruction.members && !gather(instruction, path)) return;
      if (kernel.has_wgmma) watch_registers(instruction);
      instruction.coverage = std::max(instruction.coverage, Instruction::Coverage::run);
      instruction.run(*this, active);
      if (pause_ != Pause::before) ++path.statement;
      if (pause_ == Pause::none) continue;
      if (std::exchange(pause_, Pause::none) == Pause::before) ++budget;
      path.idle_at = cluster.changes();
      return;
    } else if (instruction.kind == Instruction::kExit) {
      path = {statement + 1, path.lanes & ~active};
      return exit(active);
    } else if (active != path.lanes) {
      path = {statement + 1, path.lanes & ~active};
      return paths_.push_back({instruction.target, active});
    } else {
      path.statement = instruction.target;
      if (instruction.target == statement) path.idle_at = cluster.changes();
      if (diverged || instruction.target == statement) return;
    }
  }
}

void Warp::exit(Mask lanes) {
  alive &= ~lanes;
  if (alive != 0) return;
  if (matrix.issued != matrix.finished)
    fault(-1, "missing wgmma wait: the warp exits with a wgmma in flight");
  block.on_warp_exit(*this);
}

// wgmma is computed when it is issued, but its result may not be read until it has been waited for.
// nvcc's copies between registers are no reads, since the assembler removes them.
void Warp::watch_registers(const Instruction& instruction) {
  if (instruction.copies_register) {
    matrix.slots[instruction.slots_written[0]] = matrix.slots[instruction.slots_read[0]];
    return;
  }
  for (const uint32_t slot : instruction.slots_read) {
    if (matrix.slots[slot].result_of > matrix.finished)
      fault(-1, "missing wgmma wait: this reads an accumulator whose wgmma is in flight");
    matrix.slots[slot].read_after = matrix.fences + 1;
  }
  for (const uint32_t slot : instruction.slots_written)
    matrix.slots[slot] = {.written_after = matrix.fences + 1};
}

}  // namespace gpusim

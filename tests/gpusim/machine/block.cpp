// Blocks and clusters: how they start, meet and end.
#include <algorithm>

#include "tests/gpusim/machine/state.hpp"

namespace gpusim {
namespace {

[[noreturn]] void exit_with_copy(Warp& warp, int lane, uint32_t statement, const char* lacking) {
  warp.statement = statement;
  warp.grid.current = &warp;
  fault(lane, "copy in flight: the block exited without ", lacking);
}

}  // namespace

void BulkStore::write() const {
  for (const Chunk& chunk : chunks) {
    if (combine)
      combine(chunk.to.data(), chunk.data.data());
    else
      std::ranges::copy(chunk.data, chunk.to.data());
  }
}

Block::Block(Cluster& cluster, uint32_t rank, Dim3 index)
    : cluster(cluster),
      rank(rank),
      index(index),
      shared(cluster.grid.kernel.dynamic_shared_start + cluster.grid.launch.dynamic_shared_bytes,
             true) {
  for (uint32_t i = 0; i < cluster.grid.warps_per_block(); ++i) {
    cluster.running.push_back(&warps.emplace_back(*this, i));
    alive_warps |= 1U << i;
  }
}

void Block::try_to_pass(NamedBarrier& barrier) {
  const bool complete =
      barrier.expected == 0
          ? (alive_warps & ~barrier.arrived) == 0
          : barrier.expected == static_cast<uint32_t>(std::popcount(barrier.arrived));
  if (barrier.arrived == 0 || !complete) return;
  for (const int i : Lanes{barrier.waiting}) {
    warps[i].order.acquire(kAllLanes, barrier.released);
    warps[i].arrival = {.passed = true, .votes = barrier.votes, .voters = barrier.voters};
  }
  barrier = {};
  ++cluster.own_changes;
}

void Block::on_warp_exit(Warp& warp) {
  alive_warps &= ~(1U << warp.index);
  ++cluster.own_writes;
  cluster.grid.last_exit = cluster.grid.counters.instructions;
  for (NamedBarrier& barrier : barriers) try_to_pass(barrier);
  cluster.try_to_pass_barrier();
  if (alive_warps != 0) return;

  // Its shared memory now goes to another block.
  for (Warp& each : warps) {
    for (const auto& [lane, group, copy] : each.small_copies.entries)
      exit_with_copy(each, lane, copy.statement, "a cp.async.wait_group for it");
    for (const auto& [lane, group, store] : each.bulk_stores.entries) {
      if (!store.source_read)
        exit_with_copy(each, lane, store.statement, "a cp.async.bulk.wait_group for it");
      store.write();
    }
  }
}

Cluster::Cluster(Grid& grid, uint64_t index)
    : grid(grid),
      index(index),
      number(grid.started.size() + 1),
      barrier_arrivals(number),
      barrier_passed(number) {
  const Dim3 size = grid.launch.cluster, at = grid.launch.clusters().position(index);
  for (uint32_t rank = 0; rank < size.count(); ++rank) {
    const Dim3 in = size.position(rank);
    blocks.emplace_back(*this, rank,
                        Dim3{at.x * size.x + in.x, at.y * size.y + in.y, at.z * size.z + in.z});
  }
  next_agent = warpgroup_agent(blocks.back().warps.back()) + 1;
  grid.started.push_back(index);
  grid.counters.blocks += size.count();
}

uint32_t Cluster::warpgroup_agent(const Warp& warp) const {
  const uint32_t warps = grid.warps_per_block();
  return grid.launch.cluster.count() * warps * kAgentsPerWarp + warp.block.rank * warps +
         warp.index / kGroupWarps;
}

void Cluster::try_to_pass_barrier() {
  const auto arrived = [&](const Warp* warp) { return warp->cluster_arrivals > barrier_phase; };
  const auto awaited = [&](const Warp* warp) { return warp->alive != 0 && !arrived(warp); };
  if (std::ranges::none_of(running, arrived) || std::ranges::any_of(running, awaited)) return;
  ++barrier_phase;
  barrier_passed = barrier_arrivals;
  ++own_changes;
}

}  // namespace gpusim

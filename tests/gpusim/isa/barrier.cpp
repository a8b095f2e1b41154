// Barriers of a warp, a block and a cluster.
#include <utility>

#include "tests/gpusim/isa/decoder.hpp"

namespace gpusim {
namespace {

void warp_barrier(Decoder& d) {
  d.require({"sync"});
  const Value members = *(d.instruction.members = d.value(0));
  d.emit([=](Warp& warp, Mask lanes) {
    while (lanes != 0) {
      const Mask team = warp.read(members)[first_lane(lanes)] & lanes;
      warp.order.meet(team);
      lanes &= ~team;
    }
  });
}

void arrive(Warp& warp, uint64_t id, uint64_t threads, bool waits, Mask votes) {
  Block& block = warp.block;
  if (id >= block.barriers.size() || threads % kLanes != 0)
    fault(-1, "illegal instruction: barrier ", id, " for ", threads,
          " threads; there are 16 barriers, and they count whole warps");
  NamedBarrier& barrier = block.barriers[id];
  const auto expected = static_cast<uint32_t>(threads / kLanes);
  if (barrier.arrived == 0)
    barrier = {.expected = expected,
               .statement = warp.statement,
               .released = Knowledge(warp.cluster.number)};
  if (has(barrier.arrived, warp.index))
    fault(-1, "divergent barrier: the warp arrives at barrier ", id, " twice before it completes");
  if (barrier.expected != expected)
    fault(-1, "divergent barrier: warps give barrier ", id, " different thread counts");
  if (expected == 0 && barrier.statement != warp.statement) {
    const Kernel& kernel = warp.grid.kernel;
    const int other = kernel.function.statements[barrier.statement].location;
    fault(-1, "divergent barrier: other warps wait at another one, at ",
          ptx::describe_location(*kernel.module, kernel.function, other));
  }
  warp.order.meet(warp.active);
  warp.order.release(warp.active, barrier.released);
  barrier.arrived |= 1U << warp.index;
  barrier.votes += std::popcount(votes & warp.active);
  barrier.voters += std::popcount(warp.active);
  if (waits) barrier.waiting |= 1U << warp.index;
  warp.arrival.waiting = waits;
  block.try_to_pass(barrier);
}

void block_barrier(Decoder& d) {
  enum Kind { kSync, kArrive, kReduce };
  const int kind = d.require_any({"sync", "arrive", "red"});
  const int reduction = kind == kReduce ? d.require_any({"popc", "and", "or"}) : 0;
  d.ignore({"cta", "aligned", "u32", "pred"});
  const size_t first = kind == kReduce ? 1 : 0;
  const Value id = d.value(first), none = d.constant(0);
  const Value threads = d.count() == 2 + 2 * first ? d.value(first + 1) : none;
  const Value to = kind == kReduce ? d.value(0) : Value{};
  const Value vote = kind == kReduce ? d.value(d.count() - 1) : none;
  d.needs_whole_warp();
  d.emit([=](Warp& warp, Mask lanes) {
    const int lane = first_lane(lanes);
    if (!warp.arrival.waiting && !warp.arrival.passed)
      arrive(warp, warp.read(id)[lane], warp.read(threads)[lane], kind != kArrive,
             warp.true_lanes(vote));
    if (warp.arrival.waiting) return warp.block_here();
    const auto [waiting, passed, votes, voters] = std::exchange(warp.arrival, {});
    const uint32_t result = std::array<uint32_t, 3>{votes, votes == voters, votes != 0}[reduction];
    if (kind == kReduce)
      for (const int each : Lanes{lanes}) warp.set(to, each, result);
  });
}

void cluster_barrier(Decoder& d) {
  const bool waits = d.require_any({"arrive", "wait"}) == 1, relaxed = d.take("relaxed");
  d.ignore({"aligned", "release", "acquire"});
  d.needs_whole_warp();
  d.emit([=](Warp& warp, Mask lanes) {
    Cluster& cluster = warp.cluster;
    if (warp.cluster_arrivals != warp.cluster_waits + (waits ? 1 : 0))
      fault(-1, "divergent barrier: a cluster barrier's arrive and wait must take turns");
    if (waits) {
      if (cluster.barrier_phase < warp.cluster_arrivals) return warp.block_here();
      ++warp.cluster_waits;
      return warp.order.acquire(lanes, cluster.barrier_passed);
    }
    if (!relaxed) warp.order.release(lanes, cluster.barrier_arrivals);
    for (const int lane : Lanes{relaxed ? lanes : 0})
      warp.order.release_last_fence(lane, cluster.barrier_arrivals, Atomicity::cluster);
    ++warp.cluster_arrivals;
    cluster.try_to_pass_barrier();
  });
}

void barrier(Decoder& d) {
  if (d.take("warp")) return warp_barrier(d);
  d.take("cluster") ? cluster_barrier(d) : block_barrier(d);
}

}  // namespace

Opcodes barrier_opcodes() { return {{"bar", barrier}, {"barrier", barrier}}; }

}  // namespace gpusim

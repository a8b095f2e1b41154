// Happens-before, as vector clocks.
//
// An agent is anything that accesses memory: a thread, a warp acting as one, a warpgroup's tensor
// cores, or the copies that complete on one mbarrier. Agents are numbered within their cluster.
// Clocks share their storage until they differ, so after a barrier a whole block holds one.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "tests/gpusim/base/bits.hpp"

namespace gpusim {

// How far into each agent's life one has seen.
class Clock {
 public:
  // `home` is the cluster whose agents are quickest to look up. No cluster has the number 0.
  explicit Clock(uint32_t home = 0) : home_(home) {}

  bool covers(uint32_t cluster, uint32_t agent, uint32_t time) const {
    const Times* times = cluster == home_ ? own_.get() : find(cluster);
    return times != nullptr && agent < times->size() && time <= (*times)[agent];
  }
  // For agent `first + i` of the home cluster, for each bit i.
  void advance(uint32_t first, uint64_t agents, uint32_t time);
  void join(const Clock& other);

 private:
  using Times = std::vector<uint32_t>;
  using SharedTimes = std::shared_ptr<Times>;
  using Others = std::map<uint32_t, SharedTimes>;

  const Times* find(uint32_t cluster) const;
  void join(uint32_t cluster, const SharedTimes& times);

  uint32_t home_;
  SharedTimes own_;
  std::shared_ptr<Others> others_;
};

struct Knowledge {
  Knowledge() : Knowledge(0) {}
  explicit Knowledge(uint32_t home) : seen(home), proxied{Clock(home), Clock(home)} {}

  void join(const Knowledge& other) {
    seen.join(other.seen);
    proxied[0].join(other.proxied[0]);
    proxied[1].join(other.proxied[1]);
  }

  Clock seen;
  // What a proxy fence has also shown to TMA and wgmma, in global and in shared memory.
  Clock proxied[2];
};

}  // namespace gpusim

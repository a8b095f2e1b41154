#pragma once

#include <algorithm>

#include "train/device/device.hpp"

namespace train {

// In a round, each rank takes at most one microbatch: number j goes to rank j mod ranks.
struct Round {
  Span samples;      // this rank's; none if it only serves its shards
  int contributors;  // the ranks from 0 that have some
  bool is_first;
};

constexpr Round kOnlyRound{{}, 1, true};

// Called by all ranks between the rounds of long work, which it may end by throwing.
using Pause = std::function<void()>;

inline std::vector<Round> deal_rounds(int64_t samples, int64_t microbatch, const Device& device) {
  std::vector<Round> rounds;
  for (int64_t first = 0; first < samples; first += microbatch * device.ranks()) {
    const int64_t own = std::min(first + microbatch * device.rank(), samples);
    const int64_t waiting = divide_up(samples - first, microbatch);
    rounds.push_back({{own, std::min(microbatch, samples - own)},
                      static_cast<int>(std::min<int64_t>(waiting, device.ranks())),
                      first == 0});
  }
  return rounds;
}

}  // namespace train

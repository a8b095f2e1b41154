// One rank's work, in order.
#pragma once

#include "vae/graph/graph.hpp"

namespace ht::vae {

// A stored band, or the rows of another rank's that this one needs. It never changes once written.
struct Tile {
  Value value;
  Band band;
  int64_t bytes;
};

struct Use {
  int32_t tile;
  bool writes = false;
  // In an exchange, which sends these rows of what it reads, and receives what it writes.
  int32_t peer = -1;
  Range rows;
};

struct Step {
  // All ranks have the same exchanges and checkpoints, in the same order.
  enum class Kind { compute, exchange, checkpoint };
  Kind kind;
  Value value = kNoValue;
  int64_t sample = 0;
  Band band{};
  Range uses;
  double seconds = 0;  // an estimate
  double done = 0;     // at a checkpoint: the share of forward, or of backward
};

struct Steps {
  std::vector<Step> all;
  std::vector<Use> uses;
  std::vector<Tile> tiles;
  size_t forward_count = 0;
  int64_t scratch_bytes = 0;
  double seconds = 0, multiply_adds = 0;
  uint64_t digest = 0;  // of the order, which all ranks share

  std::span<const Use> uses_of(const Step& step) const {
    return std::span(uses).subspan(step.uses.first, step.uses.count);
  }
};

}  // namespace ht::vae

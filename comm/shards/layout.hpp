// Which rank owns what.
//
// A unit's parameters lie end to end, each in its own dtype, and so do its fp32 gradients. Both are
// cut at the same elements into a nearly equal part a rank, so a unit moves as one message between
// each pair however many parameters it has. Cuts fall only between a parameter's blocks, which
// makes the blocks, and so the gradient norm, the same for any number of ranks.
#pragma once

#include <array>
#include <vector>

#include "comm/transport/split.hpp"
#include "halotile/shards.h"

namespace ht {

constexpr int64_t kShardBlock = 4096;  // elements
constexpr int64_t kFloatBytes = sizeof(float);

// The ways in which a unit can be whole.
enum Form { kComputed, kStored, kGradients, kFormCount };

struct ShardLayout {
  struct Parameter {
    int64_t elements;
    DType stored, computed;
    int unit;
    bool frozen, offloaded;
    int64_t position = 0;                       // among the unit's elements
    std::array<int64_t, kFormCount> offsets{};  // in bytes

    DType dtype(Form form) const {
      return form == kGradients ? DType::f32 : form == kStored ? stored : computed;
    }
    // Of so many elements, with the padding after them.
    int64_t bytes(Form form, int64_t count) const;
  };
  struct Unit {
    std::vector<int> parameters;
    Partition elements;
    std::array<Partition, kFormCount> bytes;
    bool converts = false, offloads = false;

    // Whether a rank's values can travel just as it keeps them.
    bool is_plain(Form form) const { return !offloads && (form == kStored || !converts); }
  };

  ShardLayout(const ht_shards_desc& desc, int rank_count);

  bool keeps_all() const { return ranks == 1 || strategy == HT_STRATEGY_NOTHING; }
  bool is_in_place(int unit) const { return keeps_all() && units[unit].is_plain(kComputed); }
  bool stays_whole(int unit) const;
  // Of the units that take turns in a pool of buffers.
  int64_t largest(Form form) const;

  // In the parameter's elements. A rank adds up the gradients that it owns, and may keep more.
  Range owned(int parameter, int rank) const;
  Range kept(int parameter, int rank) const;
  Range kept_bytes(int unit, Form form, int rank) const;
  // Where the kept elements start, among the kept bytes.
  int64_t kept_offset(int parameter, Form form, int rank) const;
  int64_t owned_blocks(int parameter, int rank) const;

  ht_shards_needs needs() const;

  int ranks, states;
  ht_shard_strategy strategy;
  std::vector<Parameter> parameters;
  std::vector<Unit> units;
  uint64_t digest = 0;
};

}  // namespace ht

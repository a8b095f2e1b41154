// Which rank owns what.
//
// A unit's parameters lie end to end, each in its own dtype, and so do its fp32 gradients. Both are
// cut at the same elements into a nearly equal part a rank, so a unit moves as one message between
// each pair however many parameters it has. Cuts fall only between a parameter's blocks, which
// makes the blocks, and so the gradient norm, the same for any number of ranks.
#pragma once

#include <span>
#include <vector>

#include "comm/transport/split.hpp"
#include "halotile/shards.h"

namespace ht {

constexpr int64_t kShardBlock = 4096;  // elements

struct ShardLayout {
  struct Parameter {
    int64_t elements;
    DType dtype;
    int unit;
    bool frozen;
    int64_t value_offset;     // in the unit's bytes
    int64_t gradient_offset;  // in the unit's floats
  };
  struct Unit {
    std::vector<int> parameters;
    Partition values;     // bytes
    Partition gradients;  // floats
  };

  ShardLayout(std::span<const ht_parameter_desc> descs, int ranks);

  // In the parameter's elements.
  Range owned(int parameter, int rank) const;

  std::vector<Parameter> parameters;
  std::vector<Unit> units;
  uint64_t digest = 0;
};

}  // namespace ht

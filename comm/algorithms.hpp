// The two patterns behind the collectives and the shards.
#pragma once

#include "comm/channel.hpp"

namespace ht {

// Fills each rank's place in each whole from its part.
void gather_parts(Channel& channel, std::span<const Split> splits);

// The same for some ranks, in order. The others have no whole.
void gather_parts_at(Channel& channel, const Split& split, std::span<const int> askers);

struct Reduction {
  ht_reduction kind;
  bool accumulates = false;   // whether a part holds an earlier result, which then comes first
  bool to_all = false;        // whether each whole gets all parts; they must then be in place
  std::span<const int> only;  // if not all count: those that do, in order. The rest have no whole
};

// Sends each place in each whole to its owner, which folds what it gets into its part in rank
// order. This moves the bytes of a ring reduce-scatter, but the order of a sum does not depend on
// who owns it.
void reduce_to_owners(Channel& channel, std::span<const Split> splits, Reduction reduction);

}  // namespace ht

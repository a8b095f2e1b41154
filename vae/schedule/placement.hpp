// Gives each tile its addresses, and spills those that do not fit.
#pragma once

#include "vae/schedule/steps.hpp"

namespace ht::vae {

// Some bytes, from one step to another.
struct Stay {
  int32_t tile;
  int32_t first, last;
  bool is_loaded = false;  // and not written there
  int64_t offset = 0;
};

struct Placement {
  std::vector<Stay> stays;             // by their first step
  std::vector<int64_t> spill_offsets;  // by tile; -1 if it is never spilled
  int64_t bytes = 0, spill_bytes = 0;
  double spill_traffic = 0;
};

Placement place_all(const Steps& steps);
// As little as the steps can do with.
Placement place_fewest(const Steps& steps);
// Within `room`, if that is possible. Tiles leave and return early enough for `bytes_a_second`.
Placement place_within(const Steps& steps, int64_t room, double bytes_a_second);

}  // namespace ht::vae

// Puts the turns in order. Each runs only when a target needs it, so the layers between two sweeps
// follow each other down the image, a band apart, and nothing is computed twice for a halo.
#pragma once

#include <unordered_map>

#include "vae/graph/task.hpp"
#include "vae/schedule/machine.hpp"
#include "vae/schedule/steps.hpp"

namespace ht::vae {

struct Ordering {
  const Stream& stream;
  const Machine& machine;
  const Bindings& rehearsal;
  int64_t latent_frames;
  std::unordered_map<uint64_t, int64_t> scratch_by_form;  // kept from one schedule to the next

  // `chunk` latent frames go through a band before the next band starts.
  Steps steps_for(const Graph& graph, const Tiling& tiling, int64_t chunk);
};

}  // namespace ht::vae

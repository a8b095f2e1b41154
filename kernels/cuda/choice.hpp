// Picks one of the kernels that can do a call. See halotile/tuning.h.
#pragma once

#include "kernels/cuda/launcher.hpp"

namespace ht::cuda {

struct Candidate {
  Kernel kernel;
  const char* objection = nullptr;  // why it cannot do the call
  const char* drawback = nullptr;   // why it is taken only if it is asked for
  // An objection that takes long to find, and so is sought only once the kernel is asked for.
  std::function<const char*()> late_objection;
};

struct Problem {
  std::string text;
  std::string sizes;  // what no choice may depend on
};

// The tuned kernel if it has no objection; otherwise the first with nothing against it, which there
// must be. `describe` is called only if the stream is tuned or watched.
Kernel choose(Launcher& on, std::initializer_list<Candidate> candidates,
              const std::function<Problem()>& describe);

}  // namespace ht::cuda

// Checks and times the kernels that can do one call.
#pragma once

#include "train/tune/workload.hpp"

namespace train {

struct Entrant {
  std::string kernel;
  double seconds = 0;
  std::string failure;  // if there is one, it was not timed
  bool is_wrong = false;
};

struct Contest {
  std::vector<Entrant> entrants;  // the default first; none if it has no rival
  std::string winner;             // empty if none passed
};

// Leaves the stream with the winner as its choice for the problem.
Contest hold_contest(Device& device, const Call& call, bool with_vendor);

}  // namespace train

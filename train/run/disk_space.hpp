#pragma once

#include "train/run/job.hpp"

namespace train {

// Refuses a run whose files could not all be written: for a path that is in the way, or for want of
// room at the moment when it holds the most.
void check_room_to_save(const Job& job);

}  // namespace train

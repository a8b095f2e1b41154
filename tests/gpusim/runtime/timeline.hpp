// The file of --timeline: a line of JSON for each piece of queued work, as it runs.
#pragma once

#include <string_view>

#include "tests/gpusim/runtime/queue.hpp"

namespace gpusim {

// Remembers the NVTX ranges that are open now, which a graph then repeats at each replay. `bytes`
// are those of a copy or a memset.
Action on_timeline(std::string_view what, uint64_t bytes, Action action);

}  // namespace gpusim

// The files of --counters and --coverage, each a line of JSON for a launch.
#pragma once

#include "tests/gpusim/machine/state.hpp"

namespace gpusim {

void write_counters(const Grid& grid);
// The statements that have run for the first time, but for branches. An offset counts from the
// kernel's name in its PTX.
void write_coverage(const Kernel& kernel);

}  // namespace gpusim

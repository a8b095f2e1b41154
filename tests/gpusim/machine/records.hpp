// The files of --counters, --coverage and --timeline, each a line of JSON for a launch.
#pragma once

#include "tests/gpusim/machine/state.hpp"

namespace gpusim {

void write_counters(const Grid& grid);
// The statements that have run for the first time, but for branches. An offset counts from the
// kernel's name in its PTX.
void write_coverage(const Kernel& kernel);

struct NamedRange {
  uint64_t number;  // tells apart two of one name
  std::string name;
};
void write_timeline(const std::string& what, uint64_t bytes, const std::vector<NamedRange>& ranges);

}  // namespace gpusim

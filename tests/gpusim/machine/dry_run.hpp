// A dry run has no accesses to check, but the pointers that the kernel would load can be.
#pragma once

#include "tests/gpusim/machine/launch.hpp"

namespace gpusim {

void check_pointers(const Launch& launch);

}  // namespace gpusim

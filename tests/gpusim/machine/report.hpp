// Words for a fault: the kernel, source line, block and thread of each side.
#pragma once

#include "tests/gpusim/machine/state.hpp"

namespace gpusim {

std::string demangle(std::string_view symbol);
std::string kernel_name(const Kernel& kernel);
std::string source_line(const Kernel& kernel, uint32_t statement);
std::string describe(const Grid& grid, const Fault& fault);
std::string describe(const Grid& grid, const Race& race);
std::string describe_unsupported(const ptx::Variable& variable);
// The lines that say where the warps of a stuck kernel are.
std::string describe_stuck(const Grid& grid, const std::vector<std::unique_ptr<Cluster>>& resident,
                           uint64_t unstarted_clusters);

}  // namespace gpusim

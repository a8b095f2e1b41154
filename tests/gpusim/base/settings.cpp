#include "tests/gpusim/base/settings.hpp"

#include <cstdlib>
#include <sstream>

#include "tests/gpusim/base/fault.hpp"

namespace gpusim {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) stop(text(name, " is not set; start the program with the gpusim command"));
  return value;
}

uint64_t number(const char* name) { return std::stoull(variable(name)); }

Settings read_settings() {
  Settings chosen{.arch = kArchitectures[number("GPUSIM_ARCH")],
                  .gpus = static_cast<int>(number("GPUSIM_GPUS")),
                  .memory_bytes = number("GPUSIM_MEMORY"),
                  .seed = number("GPUSIM_SEED"),
                  .exact = number("GPUSIM_EXACT") != 0,
                  .dry = number("GPUSIM_DRY") != 0,
                  .blocks_over = number("GPUSIM_BLOCKS_OVER"),
                  .max_polls = number("GPUSIM_MAX_POLLS"),
                  .max_instructions = number("GPUSIM_MAX_INSTRUCTIONS"),
                  .counters_file = variable("GPUSIM_COUNTERS"),
                  .coverage_file = variable("GPUSIM_COVERAGE"),
                  .timeline_file = variable("GPUSIM_TIMELINE")};
  chosen.arch.multiprocessors = static_cast<int>(number("GPUSIM_SMS"));
  std::istringstream blocks(variable("GPUSIM_BLOCKS"));
  for (int64_t block = 0; blocks >> block;) chosen.blocks.push_back(block);
  return chosen;
}

}  // namespace

const Settings& settings() {
  static const Settings* const chosen = new Settings(read_settings());  // outlives exit handlers
  return *chosen;
}

}  // namespace gpusim

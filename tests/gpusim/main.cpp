// The gpusim command: starts a program with the simulator in place of the CUDA runtime.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "tests/gpusim/base/settings.hpp"

namespace {

namespace fs = std::filesystem;
using gpusim::kArchitectures;

constexpr int kUsageStatus = 2, kNotFoundStatus = 127;

void pass(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }
void pass(const char* name, uint64_t value) { pass(name, std::to_string(value)); }

// Returns its absolute path, since the program may change its folder.
std::string start_file(const std::string& option, const std::string& path) {
  if (path.empty()) return path;
  if (!std::ofstream(path))
    throw std::invalid_argument(option + ": cannot write " + path + ": " + std::strerror(errno));
  return fs::absolute(path);
}

int start(int argc, char** argv) {
  std::map<std::string, size_t> architectures;
  for (const auto& each : kArchitectures) architectures[each.name] = &each - kArchitectures;
  std::string arch = "sm_90a", counters, coverage;
  int gpus = 1, multiprocessors = 0;
  uint64_t seed = 0, memory = 0, blocks_over = 1024;
  bool exact = false, dry = false;
  std::vector<int64_t> blocks;

  CLI::App app("Runs a CUDA program on simulated GPUs, and stops it at its first fault.", "gpusim");
  app.option_defaults()->always_capture_default();
  app.add_option("--gpus", gpus, "How many")->check(CLI::Range(1, gpusim::kMaxGpus));
  app.add_option("--arch", arch, "Of which architecture")->check(CLI::IsMember(architectures));
  app.add_flag("--exact", exact, "Round as the H100's tensor cores do; slower");
  app.add_option("--seed", seed, "For the order of streams, blocks and warps")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--memory", memory, "Of each GPU, such as 24GiB; 0 is the real card's")
      ->transform(CLI::AsSizeValue(true));
  app.add_option("--sms", multiprocessors, "Multiprocessors; 0 is the real card's")
      ->check(CLI::Range(0, 1024));
  app.add_flag("--dry", dry, "Check launches and count memory, but run no kernel");
  app.add_option("--blocks", blocks, "Run only these blocks of a large launch; -1 is the last")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->default_str("");
  app.add_option("--blocks-over", blocks_over, "A launch is large above this many blocks")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--counters", counters, "Write a line of JSON for each launch to this file");
  app.add_option("--coverage", coverage, "Write the PTX statements that ran to this file");
  app.footer(
      "Then PROGRAM and its arguments. The exit status is the program's, or 70 after a fault.");
  app.prefix_command();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }
  char** command = argv + argc - app.remaining().size();
  if (*command != nullptr && std::strcmp(*command, "--") == 0) ++command;
  if (*command == nullptr) throw std::invalid_argument("no program is given; see gpusim --help");
  if (**command == '-')
    throw std::invalid_argument(std::string("there is no option ") + *command +
                                "; see gpusim --help");

  const gpusim::Architecture& chosen = kArchitectures[architectures.at(arch)];
  std::string block_list;
  for (const int64_t block : blocks) block_list += std::to_string(block) + " ";
  pass("GPUSIM_ARCH", architectures.at(arch));
  pass("GPUSIM_GPUS", gpus);
  pass("GPUSIM_EXACT", exact ? 1 : 0);
  pass("GPUSIM_SEED", seed);
  pass("GPUSIM_MEMORY", memory != 0 ? memory : static_cast<uint64_t>(chosen.memory_gib) << 30);
  pass("GPUSIM_SMS", multiprocessors != 0 ? multiprocessors : chosen.multiprocessors);
  pass("GPUSIM_DRY", dry ? 1 : 0);
  pass("GPUSIM_BLOCKS", block_list);
  pass("GPUSIM_BLOCKS_OVER", blocks_over);
  pass("GPUSIM_COUNTERS", start_file("--counters", counters));
  pass("GPUSIM_COVERAGE", start_file("--coverage", coverage));

  const fs::path libraries =
      fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib/gpusim";
  const char* path = std::getenv("LD_LIBRARY_PATH");
  pass("LD_LIBRARY_PATH",
       libraries.string() + (path != nullptr && *path != '\0' ? std::string(":") + path : ""));
  execvp(*command, command);
  std::fprintf(stderr, "gpusim: cannot run %s: %s\n", *command, std::strerror(errno));
  return kNotFoundStatus;
}

}  // namespace

int main(int argc, char** argv) try {
  return start(argc, argv);
} catch (const std::exception& error) {
  std::fprintf(stderr, "gpusim: %s\n", error.what());
  return kUsageStatus;
}

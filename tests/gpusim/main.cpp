// The gpusim command: starts a program with the simulator in place of the CUDA runtime.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <charconv>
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

// CLI11 alone reads 010 as octal, and wraps what does not fit.
template <class Number>
CLI::Validator decimal(bool has_unit = false) {
  const auto rewrite = [=](std::string& word) -> std::string {
    Number number = 0;
    const auto [rest, error] = std::from_chars(word.data(), word.data() + word.size(), number);
    if (error == std::errc::result_out_of_range) return word + " is too large";
    if (error != std::errc() || (*rest != '\0' && !has_unit))
      return word + " is not a whole number" + (std::is_signed_v<Number> ? "" : " of 0 or more");
    word = std::to_string(number) + rest;
    return "";
  };
  return {rewrite, ""};
}

int start(int argc, char** argv) {
  std::map<std::string, size_t> architectures;
  for (const auto& each : kArchitectures) architectures[each.name] = &each - kArchitectures;
  std::string arch = "sm_90a", counters, coverage, timeline;
  int gpus = 1, multiprocessors = 0;
  uint64_t seed = 0, memory = 0, blocks_over = 1024;
  uint64_t max_polls = 5000, max_instructions = 100'000'000;
  bool exact = false, dry = false;
  std::vector<int64_t> blocks;

  CLI::App app("Runs a CUDA program on simulated GPUs, and stops it at its first fault.", "gpusim");
  app.option_defaults()->always_capture_default();
  const auto add_number = [&]<class Number>(const char* name, Number& value, const char* help) {
    return app.add_option(name, value, help)->transform(decimal<Number>());
  };
  add_number("--gpus", gpus, "How many")->check(CLI::Range(1, gpusim::kMaxGpus));
  app.add_option("--arch", arch, "Of which architecture")->check(CLI::IsMember(architectures));
  app.add_flag("--exact", exact, "Round as the H100's tensor cores do; slower");
  add_number("--seed", seed, "For the order of streams, blocks and warps");
  app.add_option("--memory", memory, "Of each GPU, such as 24GiB; 0 is the real card's")
      ->transform(CLI::AsSizeValue(true))
      ->transform(decimal<uint64_t>(true));  // which runs first
  add_number("--sms", multiprocessors, "Multiprocessors; 0 is the real card's")
      ->check(CLI::Range(0, 1024));
  app.add_flag("--dry", dry, "Check launches and count memory, but run no kernel");
  app.add_option("--blocks", blocks, "Run only these blocks of a large launch; -1 is the last")
      ->transform(decimal<int64_t>())
      ->delimiter(',')
      ->allow_extra_args(false)
      ->default_str("");
  add_number("--blocks-over", blocks_over, "A launch is large above this many blocks");
  add_number("--max-polls", max_polls, "Rounds of polling with no change that make a deadlock");
  add_number("--max-instructions", max_instructions,
             "Instructions with no warp's exit that make an endless loop");
  app.add_option("--counters", counters, "Write a line of JSON for each launch to this file");
  app.add_option("--coverage", coverage, "Write the PTX statements that ran to this file");
  app.add_option("--timeline", timeline, "Write all queued work and its NVTX ranges to this file");
  app.footer(
      "Then PROGRAM and its arguments. The exit status is the program's, or 70 after a fault.");
  app.prefix_command();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }
  // An unknown option is left over too, ahead of the program.
  const std::vector<std::string> rest = app.remaining();
  if (!rest.empty() && rest[0].starts_with('-') && rest[0] != "--")
    throw std::invalid_argument("there is no option " + rest[0] + "; see gpusim --help");
  char** command = argv + argc - rest.size();
  if (*command != nullptr && std::strcmp(*command, "--") == 0) ++command;
  if (*command == nullptr) throw std::invalid_argument("no program is given; see gpusim --help");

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
  pass("GPUSIM_MAX_POLLS", max_polls);
  pass("GPUSIM_MAX_INSTRUCTIONS", max_instructions);
  pass("GPUSIM_COUNTERS", start_file("--counters", counters));
  pass("GPUSIM_COVERAGE", start_file("--coverage", coverage));
  pass("GPUSIM_TIMELINE", start_file("--timeline", timeline));

  const fs::path libraries =
      fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib/gpusim";
  const char* path = std::getenv("LD_LIBRARY_PATH");
  pass("LD_LIBRARY_PATH",
       libraries.string() + (path != nullptr && *path != '\0' ? std::string(":") + path : ""));
  if (!timeline.empty()) pass("NVTX_INJECTION64_PATH", libraries / "libcudart.so.13");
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

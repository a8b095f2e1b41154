// Finds a model's calls, holds a contest for each, and writes the winners as a tuning file.
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "train/base/console.hpp"
#include "train/files/encodings.hpp"
#include "train/model/unet.hpp"
#include "train/run/commands.hpp"
#include "train/run/train_config.hpp"
#include "train/tune/contest.hpp"

namespace train {
namespace {

constexpr int kLargestLogMiB = 256;

Calls calls_in_log(const fs::path& path) {
  std::istringstream text(read_text(path, kLargestLogMiB));
  Calls calls;
  for (std::string line; std::getline(text, line);) calls.add_line(line);
  return calls;
}

// Those of one microbatch.
Calls calls_of_training(Device& device, const TrainConfig& config) {
  const UNet unet(config.sized_model());
  Parameters parameters(device, unet.parameter_list(), Parameters::Use::training, config.dtype());
  parameters.initialise(config.seed);
  const UNetInputs inputs = unet.blank_inputs(device, config.microbatch);
  Calls calls;
  const Watch watch(device, [&](const ht_kernel_report& report) { calls.add_line(report.line); });
  unet.backpropagate(parameters, inputs, kOnlyRound,
                     [](const Tensor& prediction) { return prediction; });
  return calls;
}

std::string tuning_text(const Device& device) {
  size_t bytes = 0;
  check(ht_stream_save_tuning(device.stream(), nullptr, 0, &bytes));
  std::string text(bytes, ' ');
  check(ht_stream_save_tuning(device.stream(), text.data(), text.size(), &bytes));
  return text;
}

void refuse_to_overwrite_another_file(const fs::path& path) {
  std::error_code absent;
  if (!fs::exists(path, absent)) return;
  std::string start;
  if (fs::is_regular_file(path)) std::getline(std::ifstream(path), start);
  if (!fs::is_regular_file(path) ||
      (fs::file_size(path) > 0 && !start.starts_with("halotile tuning")))
    fail("--out is ", path, ", which exists and is not a tuning file; choose another");
}

struct Tally {
  int tuned = 0, changed = 0, wrong = 0, failed = 0;

  void announce(const Call& call, const Contest& contest) {
    say(call.problem);
    for (const Entrant& each : contest.entrants) {
      say(each.kernel == contest.winner ? "  * " : "    ", each.kernel, ": ",
          each.failure.empty() ? fixed(each.seconds * 1e6, 1) + " us" : each.failure);
      wrong += each.is_wrong ? 1 : 0;
    }
    ++tuned;
    changed += contest.winner != contest.entrants[0].kernel ? 1 : 0;
  }

  // By the first of its calls that has a choice of kernels.
  void tune(Device& device, const std::vector<Call>& calls, bool with_vendor) {
    for (const Call& call : calls) {
      device.trim();
      try {
        const Contest contest = hold_contest(device, call, with_vendor);
        if (!contest.entrants.empty()) return announce(call, contest);
      } catch (const Error& error) {
        say("cannot tune '", call.problem, "': ", error.what());
        ht_stream_prefer(device.stream(), call.problem.c_str(), nullptr);
        ++failed;
      }
    }
  }
};

}  // namespace

int tune_command(const TuneOptions& options) {
  const std::string extension = extension_of(options.model);
  std::optional<TrainConfig> config;
  Calls calls;
  if (extension == ".yaml" || extension == ".yml")
    config = TrainConfig::read(options.model, options.overrides);
  else if (!options.overrides.empty())
    fail(options.overrides[0], " is an override, but ", options.model,
         " is not a .yaml file; leave it out");
  else if (calls = calls_in_log(options.model); calls.by_problem().empty())
    fail(options.model, " names no convolution or attention on a GPU; give a training config, or ",
         "the standard error of a run with HALOTILE_LOG=kernels");
  refuse_to_overwrite_another_file(options.out);
  AtomicFile file(options.out);

  const HardwareChoice choice = choose_hardware("cuda", {});
  say("tuning on ", choice.description);
  Device device({choice.hardware, 0, concat("tune-", getpid())});
  if (config) calls = calls_of_training(device, *config);
  Tally tally;
  for (const std::vector<Call>& of_problem : calls.by_problem())
    tally.tune(device, of_problem, !options.no_vendor);
  if (tally.tuned == 0 && tally.failed > 0)
    fail("nothing could be tuned, so ", options.out, " is not written");
  const std::string text = tuning_text(device);
  file.write(std::as_bytes(std::span(text)));
  file.commit();
  say("wrote ", options.out, ": of ", tally.tuned, " problems with a choice, ", tally.changed,
      " leave the default");
  say(tally.tuned == 0
          ? "a choice needs bf16 or fp16, and Hopper or cuDNN; HALOTILE_LOG=kernels says more"
          : "train with tuning=FILE, or from Python with HALOTILE_TUNING=FILE");
  if (tally.wrong > 0)
    say(tally.wrong, " of the kernels gave a wrong result and were left out; run halotile doctor");
  return tally.wrong + tally.failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace train

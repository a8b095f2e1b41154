// Finds a model's calls, holds a contest for each, and writes the winners as a tuning file.
#include <unistd.h>

#include <ranges>

#include "train/base/console.hpp"
#include "train/data/dataset.hpp"
#include "train/model/unet.hpp"
#include "train/run/commands.hpp"
#include "train/run/train_config.hpp"
#include "train/tune/contest.hpp"

namespace train {
namespace {

constexpr int kLargestLogMiB = 256;

Calls calls_in_log(const fs::path& path) {
  const std::string text = read_text(path, kLargestLogMiB);
  Calls calls;
  for (const auto line : std::views::split(text, '\n')) calls.add_line({line.begin(), line.end()});
  return calls;
}

// Those of one microbatch.
Calls calls_of_training(Device& device, const TrainConfig& config) {
  UNetConfig model = config.model.unet;
  if (model.height == 0) {
    const Shape pictures = load_dataset(find_training_pictures(config.data), false).shape;
    model.height = pictures[1], model.width = pictures[2];
  }
  const UNet unet(model);
  Parameters parameters(device, unet.parameter_list(), Parameters::Use::training, config.dtype());
  parameters.initialise(config.seed);
  const int64_t count = config.microbatch;
  const UNetInputs inputs{device.filled({count, model.height, model.width, model.channels}, 0),
                          device.filled({count}, 0), device.upload(std::vector<int64_t>(count))};
  Calls calls;
  const Watch watch(device, [&](const ht_kernel_report& report) { calls.add_line(report.line); });
  check(ht_shards_zero_gradients(parameters.shards(), device.stream()));
  unet.backpropagate(parameters, inputs, 1, [](const Tensor& prediction) { return prediction; });
  return calls;
}

std::string tuning_text(const Device& device) {
  size_t bytes = 0;
  check(ht_tuning_save(device.stream(), nullptr, 0, &bytes));
  std::string text(bytes, ' ');
  check(ht_tuning_save(device.stream(), text.data(), text.size(), &bytes));
  return text;
}

struct Tally {
  int tuned = 0, changed = 0, wrong = 0;

  void announce(const Call& call, const Contest& contest) {
    if (contest.entrants.empty()) return;
    say(call.problem);
    for (const Entrant& each : contest.entrants) {
      say(each.kernel == contest.winner ? "  * " : "    ", each.kernel, ": ",
          each.failure.empty() ? fixed(each.seconds * 1e6, 1) + " us" : each.failure);
      wrong += each.is_wrong ? 1 : 0;
    }
    ++tuned;
    changed += contest.winner != contest.entrants[0].kernel ? 1 : 0;
  }
};

}  // namespace

int tune_command(const TuneOptions& options) {
  std::string extension = fs::path(options.model).extension();
  for (char& letter : extension)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  std::optional<TrainConfig> config;
  Calls calls;
  if (extension == ".yaml" || extension == ".yml")
    config = TrainConfig::read(options.model, options.overrides);
  else if (!options.overrides.empty())
    fail(options.overrides[0], " is an override, but ", options.model,
         " is not a .yaml file; leave it out");
  else if (calls = calls_in_log(options.model); calls.typical().empty())
    fail(options.model, " names no convolution or attention on a GPU; give a training config, or ",
         "the standard error of a run with HALOTILE_LOG=kernels");
  if (std::error_code absent; fs::equivalent(options.model, options.out, absent))
    fail("--out is ", options.out, ", which is the input; choose another");
  AtomicFile file(options.out);

  const HardwareChoice choice = choose_hardware("cuda", {});
  say("tuning on ", choice.description);
  Device device({choice.hardware, 0, concat("tune-", getpid())});
  if (config) calls = calls_of_training(device, *config);
  Tally tally;
  for (const Call& call : calls.typical()) {
    device.trim();
    try {
      tally.announce(call, hold_contest(device, call, !options.no_vendor));
    } catch (const Error& error) {
      fail("cannot tune '", call.problem, "': ", error.what());
    }
  }
  const std::string text = tuning_text(device);
  file.write(std::as_bytes(std::span(text)));
  file.commit();
  say("wrote ", options.out, ": of ", tally.tuned, " problems with a choice, ", tally.changed,
      " leave the default");
  say(tally.tuned == 0 ? "only bf16 and fp16 have more than one kernel; set precision"
                       : "train with tuning=FILE, or from Python with HALOTILE_TUNING=FILE");
  if (tally.wrong > 0)
    say(tally.wrong, " of the kernels gave a wrong result and were left out; run halotile doctor");
  return tally.wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace train

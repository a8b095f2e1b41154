// The command line of the halotile program.
#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cctype>
#include <csignal>

#include "halotile/halotile.h"
#include "train/base/console.hpp"
#include "train/device/hardware.hpp"
#include "train/run/commands.hpp"

namespace {

constexpr int kExitUsage = 2;

// CLI11 would read 010 as octal.
std::string without_leading_zeros(std::string number) {
  while (number.size() > 1 && number.front() == '0' &&
         std::isdigit(static_cast<unsigned char>(number[1])) != 0)
    number.erase(0, 1);
  return number;
}

template <class Options>
void add_hardware_options(CLI::App& command, Options& options) {
  command.add_option("--device", options.device, "auto takes a GPU if there is one")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  command.add_option("--ranks", options.ranks, "Processes")
      ->check(CLI::Range(1, train::kMostOwnRanks));
  command.add_option("--threads", options.threads, "For each rank; 0 shares out the processors")
      ->check(CLI::Range(0, 1024));
  for (const char* name : {"--ranks", "--threads"})
    command.get_option(name)->transform(without_leading_zeros);
}

// As in Python: a GB is a GiB, as on the box of a card. CLI11's own sizes take no fraction.
std::string to_bytes(const std::string& size) {
  char* unit = nullptr;
  const double number = std::strtod(size.c_str(), &unit);
  const auto units = CLI::detail::to_lower(CLI::detail::trim_copy(unit));
  double bytes = units.empty() || units == "b" ? number : 0, factor = 1;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    factor *= 1024;
    if (units == prefix || units == prefix + "b" || units == prefix + "ib") bytes = number * factor;
  }
  if (!(bytes >= 1 && bytes <= 0x1p50))
    throw CLI::ValidationError(size + " is not a size from 1 byte to 1024TiB, such as 2GiB");
  return std::to_string(static_cast<int64_t>(bytes));
}

CLI::Option* add_size(CLI::App& command, const char* name, int64_t& bytes, const char* help) {
  return command.add_option(name, bytes, help)->transform(to_bytes)->type_name("SIZE");
}

void add_dtype(CLI::App& command, std::string& dtype) {
  command.add_option("--dtype,--precision", dtype, "Of the computation")
      ->capture_default_str()
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
}

void add_sample_options(CLI::App& command, train::SampleOptions& options) {
  command.option_defaults()->always_capture_default();
  command.add_option("MODEL", options.model, "A diffusers pipeline folder, or a run's folder")
      ->required();
  command.add_option("-o,--out", options.out,
                     "A .png grid, a .safetensors file, or a folder/ for numbered PNGs");
  command
      .add_option("--labels", options.labels, "A class a column, such as 0,3,3; by default, each")
      ->delimiter(',')
      ->default_str("");
  CLI::Option* prompts = command
                             .add_option("--prompt", options.prompts,
                                         "A column's text; by default, the cache's prompts")
                             ->allow_extra_args(false)
                             ->default_str("");
  command.add_option("--captions", options.captions, "So many of the cache's captions as prompts")
      ->check(CLI::Range(1, 1 << 24))
      ->default_str("")
      ->excludes(prompts);
  command.add_option("--cache", options.cache, "Has the texts' embeddings; by default, the run's");
  command.add_option("--rows", options.rows, "Pictures a column; by default 8, or 2 of a prompt")
      ->check(CLI::Range(1, 1 << 16))
      ->default_str("");
  command.add_option("--sampler", options.sampler, "DDIM, or DPM-Solver++")
      ->check(CLI::IsMember({"ddim", "dpm++"}));
  command.add_option("--steps", options.steps, "The sampler's")->check(CLI::Range(1, 100'000));
  command.add_option_function<double>(
      "--guidance", [&options](double value) { options.guidance = value; },
      "1 is none; by default 7.5 with text, or 2 if the model was trained for it");
  command.add_option("--seed", options.seed, "For the starting noise")
      ->check(CLI::Range(int64_t{0}, INT64_MAX));
  add_hardware_options(command, options);
  for (const char* name : {"--labels", "--captions", "--rows", "--steps", "--seed"})
    command.get_option(name)->transform(without_leading_zeros);
}

void add_tune_options(CLI::App& command, train::TuneOptions& options) {
  command
      .add_option("MODEL", options.model,
                  "A training .yaml, or the log of any run with HALOTILE_LOG=kernels")
      ->required();
  command.add_option("OVERRIDES", options.overrides, "key=value, such as precision=bf16")
      ->allow_extra_args();
  command.add_option("-o,--out", options.out, "The tuning file to write")->capture_default_str();
  command.add_flag("--no-vendor", options.no_vendor,
                   "Leave out cuDNN, whose bits depend on the batch");
}

void add_plan_options(CLI::App& command, train::PlanOptions& options) {
  command.add_option("CONFIG", options.config, "A training .yaml")->required();
  command.add_option("OVERRIDES", options.overrides, "key=value, such as microbatch=4")
      ->allow_extra_args();
  command.add_option("--cards", options.cards, "How many; by default, the config's ranks")
      ->transform(without_leading_zeros)
      ->check(CLI::Range(1, int{HT_MAX_GROUP_SIZE}));
  add_size(command, "--memory", options.memory, "Of each, such as 24GB; by default, this machine's")
      ->check(CLI::Range(int64_t{1} << 10, INT64_MAX));
  command.footer("For a model that is trained from PyTorch, run python -m halotile.plan.");
}

void add_data_options(CLI::App& command, train::DataOptions& options) {
  command
      .add_option("PATH", options.path,
                  "A folder of pictures or of tar files, a tar file or an IDX file")
      ->required();
  CLI::Option* size =
      command.add_option("--size", options.size, "Scale and crop each to a square of this side")
          ->transform(without_leading_zeros)
          ->check(CLI::Range(1, 16384));
  command.add_flag("--buckets", options.buckets, "To the nearest shape of that area instead")
      ->needs(size);
  command
      .add_option("--step", options.step,
                  "Their sides are multiples of this; precompute takes 64 for SD's VAE")
      ->transform(without_leading_zeros)
      ->check(CLI::Range(1, 16384))
      ->needs("--buckets");
  command.add_option("--dump", options.dump, "A folder to write each into, as a PNG");
}

void add_precompute_options(CLI::App& command, train::PrecomputeOptions& options) {
  command.add_option("VAE", options.vae, "A diffusers VAE folder, or a pipeline's")->required();
  command.add_option("DATA", options.data, "The pictures, as for halotile data")->required();
  command.add_option("CACHE", options.cache, "The folder to write, and then to train from")
      ->required();
  command.add_option("--size", options.size, "Scale and crop each to a square of this side")
      ->required();
  CLI::Option* buckets =
      command.add_flag("--buckets", options.buckets, "To the nearest shape of that area instead");
  command
      .add_option("--step", options.step,
                  "Their sides are multiples of so many pixels; by default, of 8 latents")
      ->needs(buckets);
  for (const char* name : {"--size", "--step"})
    command.get_option(name)->transform(without_leading_zeros)->check(CLI::Range(1, 16384));
  command.add_flag("--flip", options.flips, "Encode each one's mirror image too");
  command.add_option("--bad-files", options.bad_files, "Either way, each is named")
      ->capture_default_str()
      ->check(CLI::IsMember({"skip", "stop"}));
  add_size(command, "--memory", options.memory,
           "Each rank's limit beyond the weights, such as 2GiB");
  add_dtype(command, options.dtype);
  add_hardware_options(command, options);
  command.footer(
      "For a model that takes text, then run python -m halotile.embed TEXT_ENCODER CACHE.");
}

void add_vae_options(CLI::App& command, train::VaeOptions& options, bool encodes) {
  const char* pixels = "A .png, or a .safetensors file with the tensor pixels, in -1..1";
  const char* latents = "A .safetensors file with the tensor latents, unscaled";
  command.add_option("MODEL", options.model, "A diffusers VAE folder, or a pipeline's")->required();
  command.add_option("IN", options.in, encodes ? pixels : latents)->required();
  command
      .add_option("OUT", options.out,
                  encodes ? latents : train::concat(pixels, "; or a folder/ for numbered PNGs"))
      ->required();
  add_size(command, "--memory", options.memory,
           "Each rank's limit beyond the weights, such as 2GiB");
  add_size(command, "--spill-limit", options.spill_limit, "The most that each rank spills");
  command.add_flag("--no-spill", options.no_spill, "Only keep or compute again");
  command.add_option(
      "--scratch", options.scratch,
      "A folder for temporary files; by default OUT's, and a GPU spills to the host");
  add_dtype(command, options.dtype);
  add_hardware_options(command, options);
  command
      .add_option("--spatial", options.spatial, "Ranks that share each sample; by default, auto")
      ->check(CLI::Range(0, int{HT_MAX_GROUP_SIZE}))
      ->transform([](const std::string& text) {
        return text == "auto" ? "0" : without_leading_zeros(text);
      });
  for (const auto& [name, value, help] :
       {std::tuple{"--band-rows", &options.band_rows, "Latent rows in a band"},
        {"--chunk-frames", &options.chunk_frames, "Latent frames in a chunk"}})
    command.add_option(name, *value, help)
        ->transform(without_leading_zeros)
        ->check(CLI::Range(1, 1 << 16));
  if (encodes)
    command.add_flag("--pad", options.pads,
                     "Repeat the last row, column and frame up to a size that fits");
  command.add_flag("--plan", options.only_plans, "Say what it would take, and stop");
  command.callback([&options, encodes] { options.encodes = encodes; });
}

int run(int argc, char** argv) {
  CLI::App app("Train diffusion models, and sample from them.", "halotile");
  app.set_version_flag("--version", ht_version());
  app.require_subcommand(0, 1);

  std::string config;
  std::vector<std::string> overrides;
  CLI::App* training = app.add_subcommand("train", "Train a model; run it again to resume");
  training->add_option("CONFIG", config, "A YAML file, such as examples/fashion.yaml")->required();
  training->add_option("OVERRIDES", overrides, "key=value, such as steps=100 ranks=2")
      ->allow_extra_args();
  training->footer(
      "Main keys: model, data, out, steps, batch, microbatch, lr, seed, ranks, device, precision, "
      "save_every.\n"
      "docs/training.md has them all.");

  train::SampleOptions options;
  CLI::App* sampling = app.add_subcommand("sample", "Make pictures with a trained model");
  add_sample_options(*sampling, options);

  train::TuneOptions tune_options;
  CLI::App* tuning = app.add_subcommand("tune", "Find this GPU's fastest kernels for a model");
  add_tune_options(*tuning, tune_options);

  train::PlanOptions plan_options;
  CLI::App* planning = app.add_subcommand("plan", "Work out what fits in memory, before training");
  add_plan_options(*planning, plan_options);

  train::DataOptions data_options;
  CLI::App* data =
      app.add_subcommand("data", "List what the trainer would read, a JSON line a sample");
  add_data_options(*data, data_options);

  train::PrecomputeOptions precompute_options;
  CLI::App* precomputing = app.add_subcommand(
      "precompute", "Encode pictures into a cache of latents; run it again to update it");
  add_precompute_options(*precomputing, precompute_options);

  train::VaeOptions vae_options;
  CLI::App* vae =
      app.add_subcommand("vae", "Encode or decode exactly, at any size, in bounded memory");
  vae->require_subcommand(1);
  add_vae_options(*vae->add_subcommand("encode", "Pixels to latents"), vae_options, true);
  add_vae_options(*vae->add_subcommand("decode", "Latents to pixels"), vae_options, false);

  const CLI::App* doctor =
      app.add_subcommand("doctor", "List this machine's devices, and check every op on each");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitUsage;
  }
  train::logs_kernels();  // refuses a wrong setting before any work
  if (training->parsed()) return train::train_command(config, overrides);
  if (sampling->parsed()) return train::sample_command(options);
  if (tuning->parsed()) return train::tune_command(tune_options);
  if (planning->parsed()) return train::plan_command(plan_options);
  if (data->parsed()) return train::data_command(data_options);
  if (precomputing->parsed()) return train::precompute_command(precompute_options);
  if (vae->parsed()) return train::vae_command(vae_options);
  if (doctor->parsed()) return train::doctor_command();
  train::print_line(app.help());
  return kExitUsage;
}

// A closed one would be the next to be opened, and messages would land in that file.
void occupy_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    if (fcntl(stream, F_GETFD) == -1) open("/dev/null", O_RDWR);
}

}  // namespace

int main(int argc, char** argv) {
  occupy_standard_streams();
  // A closed pipe or a file size limit should fail one write, not end a run unsaved.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    train::say("error: ", error.what());
    return EXIT_FAILURE;
  }
}

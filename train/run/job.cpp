#include "train/run/job.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "train/base/console.hpp"
#include "train/data/buckets.hpp"
#include "train/files/picture_grid.hpp"
#include "train/model/parameter_files.hpp"
#include "train/run/disk_space.hpp"
#include "train/run/model_fit.hpp"
#include "train/run/painter.hpp"

namespace train {
namespace {

constexpr const char* kStartingWeights = "starting_weights";

std::optional<Dataset> load_held_out(TrainConfig& config, Dataset& training) {
  std::optional<Dataset> dataset;
  if (config.hold_out > 0) dataset = training.split_off(config.hold_out);
  if (config.eval_samples == 0) return std::nullopt;
  if (!dataset) dataset = training.held_out(config.data_options());
  if (!dataset) {
    say("no held-out loss: there is no ",
        training.fixed_shape() ? "t10k or test file" : "validation folder", " beside ",
        training.latents() != nullptr ? "the cache's pictures" : concat(training.source()),
        training.fixed_shape() ? "" : ", and hold_out is 0");
    return std::nullopt;
  }
  fit_model(config, *dataset);
  config.eval_samples = std::min(config.eval_samples, dataset->size());
  return dataset;
}

SampleRequest grid_of(const TrainConfig& config, const Dataset& data) {
  if (config.sample_rows == 0) return {};
  SampleRequest grid = data.texts() != nullptr
                           ? prompt_grid(*data.texts(), config.prompts)
                           : default_grid(config.model.unet, config.model.no_class_label);
  grid.rows = config.sample_rows;
  grid.solver = config.solver;
  grid.steps = config.sample_steps;
  grid.seed = config.seed;
  grid.microbatch = config.microbatch;
  return grid;
}

bool has_several_sizes(const TrainConfig& config, const Dataset& data) {
  if (data.latents() == nullptr) return config.buckets;
  for (int64_t index = 1; index < data.size(); ++index)
    if (data.size_of(index) != data.size_of(0)) return true;
  if (config.buckets)
    say("warning: buckets is true, but the latents have one size; precompute has --buckets");
  return false;
}

Framing framing_of(const TrainConfig& config, const Dataset& data) {
  const UNetConfig& unet = config.model.unet;
  const Size size{unet.width, unet.height};
  const bool has_buckets = config.buckets && !data.fixed_shape();
  return {has_buckets ? Buckets::around(size, unet.size_multiple()) : Buckets(size), unet.channels,
          config.crop == "random", config.flip};
}

// By its own checksum, which neither its name nor its line ends change.
std::string describe_tuning(const TrainConfig& config) {
  constexpr std::string_view kLastLine = "\nchecksum: ";
  const std::string& text = config.tuning.text;
  const size_t last = text.rfind(kLastLine);
  if (config.device != "cuda" || last == std::string::npos) return "none";
  return concat("checksum ", std::strtoull(&text[last + kLastLine.size()], nullptr, 10));
}

Recipe recipe_of(const TrainConfig& config, const Dataset& data) {
  Json values{{"data", data.fingerprint()},
              {"text", data.texts() != nullptr ? data.texts()->maker() : "none"},
              {"hold_out", config.hold_out},
              {"buckets", has_several_sizes(config, data)},
              {"crop", config.crop},
              {"flip", config.flip},
              {"seed", config.seed},
              {"steps", config.steps},
              {"batch", config.batch},
              {"microbatch", config.microbatch},
              {"device", config.device},
              {"vendor_gemm", config.vendor_gemm},
              {"tuning", describe_tuning(config)},
              {"precision", config.precision},
              {"loss_scale_interval", config.loss_scale_interval},
              {"label_dropout", config.label_dropout},
              {"caption_dropout", config.caption_dropout},
              {"ema_decay", config.ema_decay},
              {"lr", config.lr},
              {"warmup_steps", config.warmup_steps},
              {"lr_schedule", config.lr_schedule},
              {"beta1", config.beta1},
              {"beta2", config.beta2},
              {"weight_decay", config.weight_decay},
              {"max_grad_norm", config.max_grad_norm}};
  values.update(config.model.schedule_json());
  const Json unet = config.model.unet.to_json();
  for (const auto& [key, value] : unet.items())
    if (!key.starts_with('_')) values["model." + key] = value;
  Recipe recipe;
  for (const auto& [key, value] : values.items())
    if (!key.starts_with('_'))
      recipe[key] = value.is_string() ? value.get<std::string>() : value.dump();
  return recipe;
}

std::string describe_starting_weights(const TrainConfig& config,
                                      const std::optional<Checkpoint>& start) {
  const fs::path& weights = config.model.weights;
  if (weights.empty()) return "random values";
  // The run's own model moves on with every checkpoint, and stands for whatever it started from.
  std::error_code absent;
  if (start && start->recipe.contains(kStartingWeights) &&
      fs::equivalent(weights, ModelFolder::weights_in(config.out / "model"), absent))
    return start->recipe.at(kStartingWeights);
  return concat("weights with crc32 ", checksum_of(weights).crc32);
}

// A run may be steered, but other data, another seed or another model is another run.
void compare_recipes(const Checkpoint& checkpoint, const Recipe& recipe, const fs::path& out) {
  constexpr std::string_view kSteerable[] = {"steps",
                                             "batch",
                                             "microbatch",
                                             "device",
                                             "vendor_gemm",
                                             "tuning",
                                             "precision",
                                             "loss_scale_interval",
                                             "label_dropout",
                                             "lr",
                                             "warmup_steps",
                                             "lr_schedule",
                                             "beta1",
                                             "beta2",
                                             "weight_decay",
                                             "max_grad_norm",
                                             "clip_sample",
                                             "clip_sample_range",
                                             "crop",
                                             "flip",
                                             "caption_dropout",
                                             "ema_decay"};
  std::vector<std::string> changes;
  for (const auto& [key, before] : checkpoint.recipe) {
    const auto now = recipe.find(key);
    if (now == recipe.end() || now->second == before) continue;
    if (key == kStartingWeights)
      fail("model gives ", now->second, ", but the run in ", out, " started from ", before,
           "; to resume, change it back or set model to ", out / "model",
           "; or choose another out");
    // Buckets are dealt in whole batches.
    if (std::ranges::count(kSteerable, key) == 0 ||
        (key == "batch" && recipe.at("buckets") == "true"))
      fail(key, " is ", now->second, ", but the run in ", out, " has ", before,
           "; change it back to resume, or choose another out");
    changes.push_back(concat(key, " from ", before, " to ", now->second));
  }
  if (!changes.empty()) say("changed since the checkpoint: ", join(changes));
}

}  // namespace

Job::Job(TrainConfig given, bool writes)
    : config(std::move(given)),
      training(Dataset::open(config.data, config.data_options())),
      unet(fit_model(config, training), config.gradient_checkpointing),
      framing(framing_of(config, training)),
      schedule(config.model.schedule.value()),
      grid(grid_of(config, training)),
      recipe(recipe_of(config, training)),
      checkpoints(config.out / "checkpoints") {
  held_out = load_held_out(config, training);
  if (training.latents() != nullptr) {
    if (training.texts() != nullptr)
      check_text_encoder(config.model, config.data, *training.texts());
    check_encoder(config, *training.latents());
    if (config.sample_rows > 0) decoder = read_decoder(config.data, unet.config());
  }
  if (const int64_t channels = decoder ? decoder->info().output_channels : unet.config().channels;
      config.sample_rows > 0 && !fits_png(channels))
    fail("the pictures have ", channels,
         " channels, but a PNG of samples needs 1 or 3; set sample_rows=0");
  if (!config.model.weights.empty())
    check_parameter_file(unet.parameter_list(), just_weights(), config.model.weights);

  if (writes) {
    make_folders(config.out);
    lock.emplace(config.out);
  }
  start = checkpoints.find(config.resume_step);
  const int64_t done = start ? start->progress.step : 0;
  if (done > config.steps)
    fail("steps is ", config.steps, ", but the run in ", config.out, " is already at step ", done,
         "; raise steps, or choose another out");
  recipe[kStartingWeights] = describe_starting_weights(config, start);
  if (start)
    compare_recipes(*start, recipe, config.out);
  else if (fs::exists(config.out / "model"))
    fail(config.out,
         " has a model but no checkpoint to resume from, and training would overwrite "
         "it; move the model, or choose another out");
  if (!writes) return;
  check_room_to_save(*this);
  checkpoints.rewind_to(done);
  if (config.sample_rows > 0) make_folders(config.out / "samples");
  if (config.trace) make_folders(config.out / "trace");
}

std::string Job::settings() const {
  std::string lines = concat(
      "the step to resume from (out must be a shared folder)=", start ? start->progress.step : 0,
      "\nsave_every=", config.save_every, "\neval_samples=", held_out ? config.eval_samples : 0,
      "\nsample_rows=", config.sample_rows, "\nsample_steps=", config.sample_steps,
      "\nsampler=", kSolverNames[static_cast<size_t>(config.solver)],
      "\nprompts=", stamp_of(join(grid.prompts, "\n")), "\neval_every=", config.eval_every,
      "\nguidance=", join(config.guidance), "\nloss_scale=", config.loss_scale,
      "\nsharding=", kShardingNames[config.sharding], "\n");
  constexpr size_t kLongest = 40;
  for (const auto& [key, value] : recipe) {
    lines += concat(key, "=", value.size() <= kLongest ? value : concat("crc32 ", crc32_of(value)),
                    "\n");
  }
  return lines;
}

}  // namespace train

#include "train/run/job.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "train/base/console.hpp"
#include "train/files/picture_grid.hpp"
#include "train/model/parameter_files.hpp"

namespace train {
namespace {

constexpr const char* kStartingWeights = "starting_weights";

void fit_size(UNetConfig& unet, const Dataset& data) {
  const std::optional<Shape> fixed = data.fixed_shape();
  if (!fixed && unet.height == 0)
    fail("the model has no sample_size, but the pictures in ", data.source(),
         " need one to be scaled to; add it");
  if (!fixed && !fits_png(unet.channels))
    fail("the model's in_channels is ", unet.channels, ", but pictures have 3, or 1 as grey");
  if (!fixed) return;
  if (unet.height == 0) {
    unet.height = (*fixed)[0];
    unet.width = (*fixed)[1];
  }
  if (const Shape taken{unet.height, unet.width, unet.channels}; *fixed != taken)
    fail(data.source(), " has pictures of ", shape_text(*fixed), " ([H,W,C]), but the model takes ",
         shape_text(taken), "; change its sample_size, or its in_channels and out_channels");
  if (unet.height % unet.size_multiple() != 0 || unet.width % unet.size_multiple() != 0)
    fail(data.source(), " has pictures of ", unet.height, "x", unet.width, ", but a model of ",
         unet.levels.size(), " blocks needs multiples of ", unet.size_multiple(),
         "; use fewer blocks");
}

// Gives the model the data's size if it has none, and checks that the two fit.
const UNetConfig& fit_model(ModelFolder& model, const Dataset& data) {
  UNetConfig& unet = model.unet;
  fit_size(unet, data);
  if (!data.labels().empty()) {
    const int64_t highest = std::ranges::max(data.labels());
    const int64_t needed = highest + (model.no_class_label ? 2 : 1);
    if (unet.class_count < needed)
      fail("the labels of ", data.source(), " go up to ", highest,
           ", so num_class_embeds must be at least ", needed,
           model.no_class_label ? " (the last one means 'no class')" : "", ", but it is ",
           unet.class_count);
  }
  return unet;
}

std::optional<Dataset> load_held_out(TrainConfig& config, const Dataset& training) {
  if (config.eval_samples == 0) return std::nullopt;
  std::optional<Dataset> dataset = training.held_out(config.data_options());
  if (!dataset) {
    say("no held-out loss: there is no ",
        training.fixed_shape() ? "t10k or test file" : "validation folder", " beside ",
        training.source());
    return std::nullopt;
  }
  fit_model(config.model, *dataset);
  config.eval_samples = std::min(config.eval_samples, dataset->size());
  return dataset;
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
              {"buckets", config.buckets},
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
              {"lr", config.lr},
              {"warmup_steps", config.warmup_steps},
              {"lr_schedule", config.cosine_decay ? "cosine" : "constant"},
              {"beta1", config.beta1},
              {"beta2", config.beta2},
              {"weight_decay", config.weight_decay},
              {"max_grad_norm", config.max_grad_norm}};
  values.update(config.model.schedule.value().to_json());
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
  constexpr std::string_view kSteerable[] = {"steps",         "batch",
                                             "microbatch",    "device",
                                             "vendor_gemm",   "tuning",
                                             "precision",     "loss_scale_interval",
                                             "label_dropout", "lr",
                                             "warmup_steps",  "lr_schedule",
                                             "beta1",         "beta2",
                                             "weight_decay",  "max_grad_norm",
                                             "clip_sample",   "clip_sample_range",
                                             "crop",          "flip"};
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
      unet(fit_model(config.model, training)),
      framing(framing_of(config, training)),
      schedule(config.model.schedule.value()),
      recipe(recipe_of(config, training)),
      checkpoints(config.out / "checkpoints") {
  held_out = load_held_out(config, training);
  if (config.sample_rows > 0 && !fits_png(unet.config().channels))
    fail("the pictures have ", unet.config().channels,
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
  checkpoints.rewind_to(done);
  if (config.sample_rows > 0) make_folders(config.out / "samples");
  if (config.trace) make_folders(config.out / "trace");
}

std::string Job::settings() const {
  std::string lines = concat(
      "the step to resume from (out must be a shared folder)=", start ? start->progress.step : 0,
      "\nsave_every=", config.save_every, "\neval_samples=", held_out ? config.eval_samples : 0,
      "\nsample_rows=", config.sample_rows, "\nsample_steps=", config.sample_steps,
      "\nguidance=", config.guidance, "\nloss_scale=", config.loss_scale,
      "\nsharding=", kShardingNames[config.sharding], "\n");
  constexpr size_t kLongest = 40;
  for (const auto& [key, value] : recipe) {
    Checksum checksum;
    checksum.add(std::as_bytes(std::span(value)));
    lines +=
        concat(key, "=", value.size() <= kLongest ? value : concat("crc32 ", checksum.crc32), "\n");
  }
  return lines;
}

}  // namespace train

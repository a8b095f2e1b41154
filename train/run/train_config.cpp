#include "train/run/train_config.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "train/base/console.hpp"
#include "train/run/progress.hpp"

namespace train {
namespace {

constexpr int64_t kMaxSteps = 999'999'999;
constexpr int64_t kMaxBatch = 1 << 20;

// Empty if the key is missing, which is reported once misspelt keys have been ruled out.
ModelFolder read_model(Settings& settings) {
  if (settings.is_section("model")) return {UNetConfig::read(settings.section("model"))};
  const fs::path path = settings.path("model");
  return path.empty() ? ModelFolder{} : ModelFolder::read(path);
}

void read_optimizer(TrainConfig& config, Settings& settings) {
  config.lr = settings.number("lr", 1e-4, 0, 1e30);
  config.warmup_steps = settings.integer("warmup_steps", 0, 0, kMaxSteps);
  config.cosine_decay = settings.choice("lr_schedule", {"constant", "cosine"}) == "cosine";
  config.beta1 = settings.number("beta1", 0.9, 0, 0.999999);
  config.beta2 = settings.number("beta2", 0.999, 0, 0.999999);
  config.weight_decay = settings.number("weight_decay", 0.01, 0, 1000);
  config.max_grad_norm = settings.number("max_grad_norm", 1, 0, 1e30);
  config.precision = settings.choice("precision", {"fp32", "tf32", "bf16", "fp16"});
  config.loss_scale = settings.number("loss_scale", 65536, 1, LossScale::kLargest);
  config.loss_scale_interval = settings.integer("loss_scale_interval", 2000, 1, kMaxSteps);
}

void read_framing(TrainConfig& config, Settings& settings) {
  config.crop = settings.choice("crop", {"center", "random"});
  config.flip = settings.flag("flip", false);
  config.buckets = settings.flag("buckets", false);
  config.skips_bad_files = settings.choice("bad_files", {"skip", "stop"}) == "skip";
}

void read_running(TrainConfig& config, Settings& settings) {
  if (settings.text("device", "").starts_with("cuda:"))
    settings.refuse("device",
                    "must be auto, cpu or cuda; choose the GPU with CUDA_VISIBLE_DEVICES");
  config.device = settings.choice("device", {"auto", "cpu", "cuda"});
  config.vendor_gemm = settings.flag("vendor_gemm", true);
  config.tuning.path = settings.path("tuning");
  if (const char* usual = std::getenv("HALOTILE_TUNING");
      usual != nullptr && config.tuning.path.empty())
    config.tuning.path = usual;
  config.ranks = static_cast<int>(settings.integer("ranks", 1, 1, kMostOwnRanks));
  config.sharding = static_cast<ht_shard_strategy>(
      std::ranges::find(kShardingNames, settings.choice("sharding", kShardingNames)) -
      kShardingNames.begin());
  config.threads = static_cast<int>(settings.integer("threads", 0, 0, 1024));
  config.save_every = settings.integer("save_every", 1000, 0, kMaxSteps);
  config.keep_checkpoints = settings.integer("keep_checkpoints", 2, 1, kMaxSteps);
  const std::string resume = settings.text("resume", "latest");
  if (resume.find_first_of("0123456789") != std::string::npos)
    config.resume_step = settings.integer("resume", 0, 1, kMaxSteps);
  else if (resume != "latest")
    settings.refuse("resume", "must be latest, or the step of a checkpoint");
  config.max_minutes = settings.number("max_minutes", 0, 0, 1e9);
  config.trace = settings.flag("trace", false);
}

void read_guidance(TrainConfig& config, Settings& settings) {
  const int64_t classes = config.model.unet.class_count;
  const double usual_dropout = config.model.no_class_label ? 0.1 : 0;
  config.label_dropout = settings.number("label_dropout", usual_dropout, 0, 1);
  if (config.label_dropout > 0 && classes > 0) config.model.no_class_label = classes - 1;
  config.guidance = settings.number("guidance", config.model.no_class_label ? 2 : 1, 0, 100);
}

void check_together(const TrainConfig& config, const Settings& settings) {
  if (config.model.unet.levels.empty())
    settings.refuse("model",
                    "must be a UNet2DModel config, or the path of one or of a model folder");
  if (config.data.empty()) settings.refuse("data", "must be the path of the pictures");
  if (config.out.empty()) settings.refuse("out", "must be the folder to write to");
  if (config.steps == 0) settings.refuse("steps", "must say how long to train");
  if (config.label_dropout > 0 && config.model.unet.class_count < 2)
    settings.refuse("label_dropout",
                    "the model has no classes to drop; set label_dropout=0, or give "
                    "it num_class_embeds, one more than the classes");
  if (config.guidance != 1 && !config.model.no_class_label)
    settings.refuse("guidance",
                    "guidance needs a model trained with label_dropout; set guidance=1");
}

}  // namespace

TrainConfig TrainConfig::read(const fs::path& file, const std::vector<std::string>& overrides) {
  Settings settings = Settings::from_yaml_file(file, overrides);
  TrainConfig config{
      .model = read_model(settings), .data = settings.path("data"), .out = settings.path("out")};
  config.steps = settings.integer("steps", 0, 1, kMaxSteps);
  config.batch = settings.integer("batch", 32, 1, kMaxBatch);
  // The default must not depend on the ranks, since the microbatch decides the result's last bits.
  config.microbatch = std::min(settings.integer("microbatch", 8, 1, kMaxBatch), config.batch);
  config.seed = settings.integer("seed", 0, 0, INT64_MAX);
  const bool schedule_is_unknown = !config.model.weights.empty() && !config.model.schedule;
  if (!config.model.schedule) config.model.schedule.emplace();
  config.model.schedule->override_from(settings);
  read_framing(config, settings);
  read_optimizer(config, settings);
  read_running(config, settings);
  read_guidance(config, settings);
  const int64_t timesteps = config.model.schedule->timesteps;
  config.eval_samples = settings.integer("eval_samples", 1024, 0, kMaxBatch);
  config.sample_rows = settings.integer("sample_rows", 8, 0, 256);
  config.sample_steps =
      settings.integer("sample_steps", std::min<int64_t>(20, timesteps), 1, timesteps);
  settings.refuse_unknown_keys();
  check_together(config, settings);
  if (schedule_is_unknown)
    say("the model has no scheduler, so it is taken to use ", config.model.schedule->betas, " and ",
        config.model.schedule->prediction_type(),
        "; if not, set beta_schedule and prediction_type, or name its pipeline folder");
  return config;
}

UNetConfig TrainConfig::sized_model() const {
  UNetConfig unet = model.unet;
  if (unet.height == 0) {
    const std::optional<Shape> pictures = Dataset::open(data, {.ignored = out}).fixed_shape();
    if (!pictures) fail("the model has no sample_size, which pictures of many sizes need; add it");
    unet.height = (*pictures)[0], unet.width = (*pictures)[1];
  }
  return unet;
}

Dataset::Options TrainConfig::data_options() const {
  return {model.unet.class_count > 0 ? Dataset::Labels::required : Dataset::Labels::unwanted,
          skips_bad_files, out};
}

ht_dtype TrainConfig::dtype() const {
  if (precision == "bf16") return HT_BFLOAT16;
  return precision == "fp16" ? HT_FLOAT16 : HT_FLOAT32;
}

double TrainConfig::rate_at(int64_t step) const {
  if (step <= warmup_steps)
    return lr * static_cast<double>(step) / static_cast<double>(warmup_steps);
  if (!cosine_decay) return lr;
  const double progress =
      static_cast<double>(step - 1 - warmup_steps) / static_cast<double>(steps - warmup_steps);
  return lr * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace train

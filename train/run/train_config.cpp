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
constexpr size_t kMostPrompts = 64;

// Empty if the key is missing, which is reported once misspelt keys have been ruled out.
ModelFolder read_model(Settings& settings) {
  if (settings.is_section("model")) return {UNetConfig::read(settings.section("model"))};
  const fs::path path = settings.path("model");
  return path.empty() ? ModelFolder{} : ModelFolder::read(path);
}

void read_optimizer(TrainConfig& config, Settings& settings) {
  config.lr = settings.number("lr", 1e-4, 0, 1e30);
  config.warmup_steps = settings.integer("warmup_steps", 0, 0, kMaxSteps);
  config.lr_schedule = settings.choice("lr_schedule", {"constant", "linear", "cosine"});
  config.beta1 = settings.number("beta1", 0.9, 0, 0.999999);
  config.beta2 = settings.number("beta2", 0.999, 0, 0.999999);
  config.weight_decay = settings.number("weight_decay", 0.01, 0, 1000);
  config.max_grad_norm = settings.number("max_grad_norm", 1, 0, 1e30);
  config.ema_decay = settings.number("ema_decay", 0, 0, 0.999999);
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
  config.gradient_checkpointing = settings.flag("gradient_checkpointing", false);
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
  config.caption_dropout =
      settings.number("caption_dropout", config.model.unet.takes_text() ? 0.1 : 0, 0, 1);
  config.guidance = settings.numbers("guidance", {config.model.usual_guidance()}, 0, 100);
}

void read_evaluation(TrainConfig& config, Settings& settings) {
  config.eval_every = settings.integer("eval_every", 0, 0, kMaxSteps);
  config.hold_out = settings.integer("hold_out", 0, 0, kMaxBatch);
  config.eval_samples = settings.integer("eval_samples", 1024, 0, kMaxBatch);
  config.sample_rows = settings.integer("sample_rows", config.model.usual_rows(), 0, 256);
  config.solver = solver_named(settings.choice("sampler", kSolverNames));
  const int64_t most = config.model.schedule.value().most_steps(config.solver);
  config.sample_steps = settings.integer("sample_steps", std::min<int64_t>(20, most), 1, most);
  config.prompts = settings.texts("prompts");
}

ScheduleConfig usual_schedule(const TrainConfig& config) {
  if (config.model.unet.takes_text()) return ScheduleConfig::of_stable_diffusion();
  return {.clip_range = LatentCache::lies_in(config.data) ? 0.0 : 1.0};
}

void check_together(const TrainConfig& config, const Settings& settings) {
  if (config.model.unet.levels.empty())
    settings.refuse("model", "must be a UNet's config, or the path of one or of a model folder");
  if (config.data.empty()) settings.refuse("data", "must be the path of the pictures");
  if (config.out.empty()) settings.refuse("out", "must be the folder to write to");
  if (config.steps == 0) settings.refuse("steps", "must say how long to train");
  if (config.label_dropout > 0 && config.model.unet.class_count < 2)
    settings.refuse("label_dropout",
                    "the model has no classes to drop; set label_dropout=0, or give "
                    "it num_class_embeds, one more than the classes");
  const bool takes_text = config.model.unet.takes_text();
  if (config.caption_dropout > 0 && !takes_text)
    settings.refuse("caption_dropout", "the model has no cross_attention_dim, so it takes no text");
  if (!config.prompts.empty() && !takes_text)
    settings.refuse("prompts", "the model has no cross_attention_dim, so it takes no text");
  if (config.prompts.size() > kMostPrompts)
    settings.refuse("prompts", concat("must have at most ", kMostPrompts));
  if (config.guidance.empty()) settings.refuse("guidance", "must have a scale; 1 is none");
  if (config.guidance != std::vector{1.0} && config.model.usual_guidance() == 1)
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
  if (!config.model.schedule) config.model.schedule = usual_schedule(config);
  config.model.schedule->override_from(settings);
  read_framing(config, settings);
  read_optimizer(config, settings);
  read_running(config, settings);
  read_guidance(config, settings);
  read_evaluation(config, settings);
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
  if (LatentCache::lies_in(data)) {
    const Size size = LatentCache::read_notes(data).size;
    unet.height = size.height, unet.width = size.width;
    if (unet.takes_text()) unet.text_length = TextCache(data, unet.text_width).length();
  } else if (unet.height == 0) {
    const std::optional<Shape> pictures = Dataset::open(data, {.ignored = out}).fixed_shape();
    if (!pictures) fail("the model has no sample_size, which pictures of many sizes need; add it");
    unet.height = (*pictures)[0], unet.width = (*pictures)[1];
  }
  return unet;
}

Dataset::Options TrainConfig::data_options() const {
  return {model.unet.class_count > 0 ? Dataset::Labels::required : Dataset::Labels::unwanted,
          skips_bad_files, out, model.unet.text_width};
}

Parameters::Use TrainConfig::use() const {
  return ema_decay > 0 ? Parameters::Use::training_with_average : Parameters::Use::training;
}

double TrainConfig::rate_at(int64_t step) const {
  if (step <= warmup_steps)
    return lr * static_cast<double>(step) / static_cast<double>(warmup_steps);
  if (lr_schedule == "constant") return lr;
  const double progress =
      static_cast<double>(step - 1 - warmup_steps) / static_cast<double>(steps - warmup_steps);
  if (lr_schedule == "linear") return lr * (1 - progress);
  return lr * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

// It starts low, as in diffusers' EMAModel, so that the starting weights are soon forgotten.
double TrainConfig::average_decay_at(int64_t update) const {
  const auto count = static_cast<double>(update);
  return update == 1 ? 0 : std::min(ema_decay, count / (9 + count));
}

}  // namespace train

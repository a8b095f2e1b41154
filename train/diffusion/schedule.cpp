#include "train/diffusion/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

namespace train {
namespace {

constexpr int64_t kMaxTimesteps = 100'000;
constexpr const char* kVelocity = "v_prediction";
constexpr const char* kEpsilon = "epsilon";

// Settings::choice takes its first entry as the default.
Settings::Names starting_with(const std::string& first, Settings::Names names) {
  std::stable_partition(names.begin(), names.end(),
                        [&](const std::string& name) { return name == first; });
  return names;
}

// The keys that a scheduler's config and a training config share.
void read_process(ScheduleConfig& config, Settings& settings) {
  config.betas = settings.choice(
      "beta_schedule",
      starting_with(config.betas, {"squaredcos_cap_v2", "linear", "scaled_linear"}));
  config.beta_start = settings.number("beta_start", config.beta_start, 1e-12, 0.999);
  config.beta_end = settings.number("beta_end", config.beta_end, 1e-12, 0.999);
  config.timesteps = settings.integer("num_train_timesteps", config.timesteps, 2, kMaxTimesteps);
  const auto predictions = starting_with(config.prediction_type(), {kVelocity, kEpsilon});
  config.predicts_velocity = settings.choice("prediction_type", predictions) == kVelocity;
  if (!settings.flag("clip_sample", config.clip_range > 0))
    config.clip_range = 0;
  else if (config.clip_range == 0)
    config.clip_range = 1;
}

double beta_at(const ScheduleConfig& config, int64_t timestep) {
  const auto t = static_cast<double>(timestep);
  const auto count = static_cast<double>(config.timesteps);
  if (config.betas == "linear")
    return std::lerp(config.beta_start, config.beta_end, t / (count - 1));
  if (config.betas == "scaled_linear")
    return std::pow(
        std::lerp(std::sqrt(config.beta_start), std::sqrt(config.beta_end), t / (count - 1)), 2);
  const auto remaining = [count](double step) {
    return std::pow(std::cos((step / count + 0.008) / 1.008 * std::numbers::pi / 2), 2);
  };
  return std::min(1 - remaining(t + 1) / remaining(t), 0.999);
}

}  // namespace

ScheduleConfig ScheduleConfig::of_stable_diffusion() {
  return {.betas = "scaled_linear",
          .beta_start = 0.00085,
          .beta_end = 0.012,
          .predicts_velocity = false,
          .clip_range = 0,
          .ends_noiseless = false,
          .steps_offset = 1};
}

// Other keys belong to other samplers, which diffusers' own DDIM ignores too.
ScheduleConfig ScheduleConfig::read(Settings settings) {
  ScheduleConfig config{.betas = "linear", .predicts_velocity = false};
  const std::string kind = settings.choice(
      "_class_name",
      {"DDPMScheduler", "DDIMScheduler", "PNDMScheduler", "EulerDiscreteScheduler",
       "EulerAncestralDiscreteScheduler", "HeunDiscreteScheduler", "LMSDiscreteScheduler",
       "DPMSolverMultistepScheduler", "DPMSolverSinglestepScheduler", "DEISMultistepScheduler",
       "UniPCMultistepScheduler", "KDPM2DiscreteScheduler", "KDPM2AncestralDiscreteScheduler",
       "DPMSolverSDEScheduler", "SASolverScheduler"});
  settings.require_default("use_flow_sigmas", "false");
  const bool clips =
      settings.flag("clip_sample", kind == "DDPMScheduler" || kind == "DDIMScheduler");
  config.clip_range = clips ? settings.number("clip_sample_range", 1, 1e-6, 1e6) : 0;
  read_process(config, settings);
  settings.require_default("trained_betas", "");
  settings.require_default("thresholding", "false");
  settings.require_default("rescale_betas_zero_snr", "false");
  config.ends_noiseless = settings.flag("set_alpha_to_one", true);
  config.spacing = settings.choice("timestep_spacing", {"leading", "trailing", "linspace"});
  config.steps_offset = settings.integer("steps_offset", 0, 0, 1);
  config.variance = settings.choice(
      "variance_type", {"fixed_small", "fixed_small_log", "fixed_large", "fixed_large_log"});
  return config;
}

void ScheduleConfig::override_from(Settings& settings) { read_process(*this, settings); }

const char* ScheduleConfig::prediction_type() const {
  return predicts_velocity ? kVelocity : kEpsilon;
}

Json ScheduleConfig::to_json(const char* class_name) const {
  return {{"_class_name", class_name},
          {"_diffusers_version", kDiffusersVersion},
          {"beta_schedule", betas},
          {"beta_start", beta_start},
          {"beta_end", beta_end},
          {"num_train_timesteps", timesteps},
          {"prediction_type", prediction_type()},
          {"clip_sample", clip_range > 0},
          {"clip_sample_range", clip_range > 0 ? clip_range : 1},
          {"timestep_spacing", spacing},
          {"set_alpha_to_one", ends_noiseless},
          {"steps_offset", steps_offset},
          {"variance_type", variance}};
}

Schedule::Schedule(ScheduleConfig config) : config_(std::move(config)) {
  double signal_power = 1;
  for (int64_t timestep = 0; timestep < config_.timesteps; ++timestep) {
    signal_power *= 1 - beta_at(config_, timestep);
    levels_.push_back({std::sqrt(signal_power), std::sqrt(1 - signal_power)});
  }
}

// As diffusers does: its DPM-Solver++ spaces one more timestep than it visits, and its DDIM strides
// evenly, whatever the spacing.
std::vector<Schedule::SamplingStep> Schedule::sampling_steps(Solver solver, int64_t count) const {
  const int64_t total = config_.timesteps, points = count + (solver == Solver::dpm ? 1 : 0);
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  const auto timestep_of = [&](int64_t step) -> int64_t {
    const int64_t point = points - 1 - step;
    if (config_.spacing == "trailing")
      return std::llrint(static_cast<double>(total) -
                         static_cast<double>(step) * ratio(total, count)) -
             1;
    if (config_.spacing == "linspace")
      return point == 0 ? 0
                        : std::llrint(static_cast<double>(point) * ratio(total - 1, points - 1));
    return std::min(point * (total / points) + config_.steps_offset, total - 1);
  };
  std::vector<SamplingStep> steps(count);
  for (int64_t step = 0; step < count; ++step) {
    const int64_t timestep = steps[step].timestep = timestep_of(step);
    if (solver == Solver::dpm && step + 1 < count) steps[step].next = at(timestep_of(step + 1));
    if (solver == Solver::ddim && (timestep >= total / count || !config_.ends_noiseless))
      steps[step].next = at(std::max<int64_t>(timestep - total / count, 0));
  }
  return steps;
}

}  // namespace train

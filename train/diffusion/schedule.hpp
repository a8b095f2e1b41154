// The noise schedule and what the model predicts: diffusers' DDPMScheduler config.
#pragma once

#include <string>
#include <vector>

#include "train/files/settings.hpp"

namespace train {

struct ScheduleConfig {
  std::string betas = "squaredcos_cap_v2";
  double beta_start = 1e-4, beta_end = 0.02;  // of the two linear kinds
  int64_t timesteps = 1000;
  bool predicts_velocity = true;  // or else the noise

  // For sampling.
  double clip_range = 1;  // of the predicted picture; 0: none
  bool trailing = false;  // whether the steps count down from the last timestep, or up from 0
  int64_t steps_offset = 0;
  std::string variance = "fixed_small";  // only kept, for diffusers' DDPM sampler

  // From a scheduler_config.json.
  static ScheduleConfig read(Settings settings);
  // Applies the keys of a training config.
  void override_from(Settings& settings);
  const char* prediction_type() const;
  Json to_json() const;
};

// A noisy picture is signal * picture + noise * (standard normal noise).
struct NoiseLevel {
  double signal = 1, noise = 0;
};

class Schedule {
 public:
  explicit Schedule(ScheduleConfig config);

  const ScheduleConfig& config() const { return config_; }
  // Before timestep 0 there is no noise.
  NoiseLevel at(int64_t timestep) const { return timestep < 0 ? NoiseLevel{} : levels_[timestep]; }
  // From the noisiest.
  std::vector<int64_t> sampling_timesteps(int64_t steps) const;

 private:
  ScheduleConfig config_;
  std::vector<NoiseLevel> levels_;
};

}  // namespace train

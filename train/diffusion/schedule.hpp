// The noise schedule and what the model predicts: the config of diffusers' schedulers.
#pragma once

#include <string>
#include <vector>

#include "train/files/settings.hpp"

namespace train {

// DDIM, or DPM-Solver++ of the second order.
enum class Solver { ddim, dpm };
inline const std::vector<std::string> kSolverNames{"ddim", "dpm++"};
inline Solver solver_named(const std::string& name) {
  return name == kSolverNames.front() ? Solver::ddim : Solver::dpm;
}

struct ScheduleConfig {
  std::string betas = "squaredcos_cap_v2";
  double beta_start = 1e-4, beta_end = 0.02;  // of the two linear kinds
  int64_t timesteps = 1000;
  bool predicts_velocity = true;  // or else the noise

  // For sampling.
  double clip_range = 1;  // of the predicted picture; 0: none
  std::string spacing = "leading";
  bool ends_noiseless = true;  // or else DDIM's last step goes to timestep 0
  int64_t steps_offset = 0;
  std::string variance = "fixed_small";  // only kept, for diffusers' DDPM sampler

  static ScheduleConfig of_stable_diffusion();
  // From a scheduler_config.json.
  static ScheduleConfig read(Settings settings);
  // Applies the keys of a training config.
  void override_from(Settings& settings);
  const char* prediction_type() const;
  int64_t most_steps(Solver solver) const {
    return timesteps - (solver == Solver::dpm ? 1 + steps_offset : 0);
  }
  Json to_json(const char* class_name) const;
};

// A noisy picture is signal * picture + noise * (standard normal noise).
struct NoiseLevel {
  double signal = 1, noise = 0;
};

class Schedule {
 public:
  explicit Schedule(ScheduleConfig config);

  const ScheduleConfig& config() const { return config_; }
  NoiseLevel at(int64_t timestep) const { return levels_[timestep]; }

  struct SamplingStep {
    int64_t timestep;
    NoiseLevel next;
  };
  // From the noisiest.
  std::vector<SamplingStep> sampling_steps(Solver solver, int64_t count) const;

 private:
  ScheduleConfig config_;
  std::vector<NoiseLevel> levels_;
};

}  // namespace train

// One training step: its microbatches, the update, and what the host must know of it.
#pragma once

#include "train/data/examples.hpp"
#include "train/device/rounds.hpp"
#include "train/device/routine.hpp"
#include "train/run/job.hpp"
#include "train/run/metrics.hpp"
#include "train/run/optimizer.hpp"

namespace train {

// The same on all ranks.
struct StepOutcome {
  double loss = 0, gradient_norm = 0;
  bool interrupted = false, out_of_time = false;
  Costs costs;
};

class Stepper {
 public:
  Stepper(const Job& job, const Parameters& parameters);

  // Collective. Takes the step after `progress`; calls must follow each other without a gap.
  StepOutcome step(const Progress& progress, bool out_of_time);

 private:
  void prepare(int64_t examples_seen);
  Tensors upload(int64_t examples_seen, const Round& round);
  // Returns the examples' losses and the prediction.
  Tensors backpropagate(const Tensors& examples, const Round& round) const;
  StepOutcome share(const Tensor& report, const Tensor& norm, bool out_of_time) const;
  Costs share_costs();
  double peak_bytes() const;

  const Job& job_;
  const Parameters& parameters_;
  Device& device_;
  Optimizer optimizer_;
  TrainingExamples examples_;
  std::vector<Round> rounds_;
  Tensor loss_scale_;             // absent if there is none
  std::optional<Tensors> ahead_;  // the next step's first microbatch
  Routine microbatch_;
  WaitClock data_wait_, rank_wait_;
  int64_t shard_bytes_;
};

}  // namespace train

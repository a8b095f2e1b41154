// Shows each step in the terminal, and logs it. Only the leading rank has one.
#pragma once

#include "train/base/console.hpp"
#include "train/run/metrics.hpp"
#include "train/run/train_config.hpp"

namespace train {

class Monitor {
 public:
  Monitor(const TrainConfig& config, MetricsLog& log, int64_t steps_done, bool has_other_ranks)
      : config_(config),
        log_(log),
        has_other_ranks_(has_other_ranks),
        bar_("train", steps_done, config.steps, true) {}

  // Fills in what follows from the step's seconds.
  void add(StepMetrics metrics);

 private:
  const TrainConfig& config_;
  MetricsLog& log_;
  bool has_other_ranks_;
  ProgressBar bar_;
  Stopwatch running_;
  int64_t taken_ = 0;
  double loss_ = 0, seconds_ = 0, data_wait_ = 0, rank_wait_ = 0;  // recent means
};

}  // namespace train

// The held-out loss and the sample grids of a run.
#pragma once

#include "train/run/job.hpp"
#include "train/run/painter.hpp"

namespace train {

class Evaluator {
 public:
  // For a run that is at `step`. Drops what was logged of later steps.
  Evaluator(const Job& job, Parameters& parameters, int64_t step);

  // Both are collective.
  bool has_evaluated(int64_t step) const;
  // With the moving average, if there is one. False if a rank was asked to stop, which leaves the
  // weights as they were too.
  bool evaluate(int64_t step);

 private:
  void measure_loss(Json& report, const Pause& pause) const;
  void paint_grids(Json& report, int64_t step, const Pause& pause);

  const Job& job_;
  Parameters& parameters_;
  Device& device_;
  std::optional<HeldOutExamples> held_out_;
  std::optional<Painter> painter_;
  int64_t last_logged_ = 0;  // on the leading rank
};

}  // namespace train

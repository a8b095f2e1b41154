// metrics.jsonl: a line a step.
#pragma once

#include <optional>
#include <vector>

#include "train/files/loss_curve.hpp"

namespace train {

struct StepMetrics {
  int64_t step;
  double loss, lr, gradient_norm, images_per_second;
  std::optional<double> loss_scale;
};

class MetricsLog {
 public:
  // Keeps the lines up to `last_step`, and drops those of steps that are about to run again.
  MetricsLog(fs::path path, int64_t last_step);

  void add(const StepMetrics& metrics);
  const std::vector<LossPoint>& losses() const { return losses_; }

 private:
  fs::path path_;
  File file_;
  std::vector<LossPoint> losses_;
};

void write_evaluation(const fs::path& path, int64_t step, int64_t samples, double loss);

}  // namespace train

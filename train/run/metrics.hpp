// The logs of a run, each with a line of JSON for a step.
#pragma once

#include <optional>
#include <vector>

#include "train/files/loss_curve.hpp"

namespace train {

constexpr const char* kMetricsLog = "metrics.jsonl";
constexpr const char* kEvaluationLog = "evaluation.jsonl";

// Each is the most of any rank.
struct Costs {
  double memory_mib = 0;  // so far
  double data_wait_seconds = 0, rank_wait_seconds = 0;
};

struct StepMetrics {
  int64_t step;
  double loss, lr, gradient_norm, seconds, images_per_second, seconds_left;
  Costs costs;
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

// Keeps the lines up to `last_step`, and adds `more`. Returns the last step kept, or 0.
int64_t rewind_log(const fs::path& path, int64_t last_step, const std::string& more = "");

}  // namespace train

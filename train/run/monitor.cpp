#include "train/run/monitor.hpp"

#include <algorithm>
#include <iomanip>

namespace train {

void Monitor::add(StepMetrics metrics) {
  constexpr int64_t kRecentSteps = 20;
  const auto weight = 1 / static_cast<double>(std::min(++taken_, kRecentSteps));
  const auto blend = [weight](double& mean, double value) { mean += weight * (value - mean); };
  blend(loss_, metrics.loss);
  blend(seconds_, metrics.seconds);
  blend(data_wait_, metrics.costs.data_wait_seconds);
  blend(rank_wait_, metrics.costs.rank_wait_seconds);

  const auto batch = static_cast<double>(config_.batch);
  metrics.images_per_second = batch / metrics.seconds;
  // Over the whole run, so that it counts saving and evaluation.
  metrics.seconds_left = running_.seconds() / static_cast<double>(taken_) *
                         static_cast<double>(config_.steps - metrics.step);
  log_.add(metrics);

  const auto share = [&](double seconds) { return fixed(100 * seconds / seconds_, 0) + "%"; };
  const double rate = batch / seconds_;
  bar_.update(
      metrics.step,
      concat("loss ", fixed(loss_, 4), "  ", fixed(rate, rate < 10 ? 2 : 1), " images/s"),
      concat(std::setprecision(2), "lr ", metrics.lr, "  norm ", fixed(metrics.gradient_norm, 2),
             "  ", fixed(metrics.costs.memory_mib / 1024, 2), " GiB  waits ", share(data_wait_),
             " for data", has_other_ranks_ ? ", " + share(rank_wait_) + " for ranks" : ""));
}

}  // namespace train

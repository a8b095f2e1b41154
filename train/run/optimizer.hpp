#pragma once

#include "train/model/parameters.hpp"
#include "train/run/progress.hpp"
#include "train/run/train_config.hpp"

namespace train {

// AdamW over this rank's shards.
class Optimizer {
 public:
  Optimizer(const Parameters& parameters, const TrainConfig& config);

  // Collective. Takes the step after `progress`, from gradients that are scaled sums over the
  // batch, and returns the norm of their mean. If that is not finite, nothing changes.
  Tensor update(const Progress& progress) const;

 private:
  const Parameters& parameters_;
  const TrainConfig& config_;
  std::vector<Tensor> shards_;  // tensors_ points into these
  std::vector<ht_adamw_tensors> tensors_;
};

}  // namespace train

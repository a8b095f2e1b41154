#pragma once

#include "train/model/parameters.hpp"
#include "train/run/train_config.hpp"

namespace train {

// AdamW over this rank's shards.
class Optimizer {
 public:
  Optimizer(const Parameters& parameters, const TrainConfig& config);

  // Collective. Takes gradients that are sums over the batch, and returns the norm of their mean.
  // If that is not finite, nothing changes.
  Tensor update(int64_t step) const;

 private:
  const Parameters& parameters_;
  const TrainConfig& config_;
  std::vector<Tensor> shards_;  // tensors_ points into these
  std::vector<ht_adamw_tensors> tensors_;
};

}  // namespace train

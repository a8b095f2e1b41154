// diffusers' UNet2DModel and UNet2DConditionModel, as a list of sharding units.
#pragma once

#include <functional>
#include <optional>

#include "train/device/rounds.hpp"
#include "train/model/blocks.hpp"
#include "train/model/unet_config.hpp"

namespace train {

struct UNetInputs {
  Tensor pictures;   // [N,H,W,C]
  Tensor timesteps;  // [N], fp32
  Tensor labels;     // [N], int64; absent for a model without classes
  Tensor text;       // [N,tokens,width]; absent for a model without text
};

class UNet {
 public:
  // One that `recomputes` keeps only its blocks' inputs for backward.
  explicit UNet(UNetConfig config, bool recomputes = false);

  const UNetConfig& config() const { return config_; }
  const ParameterList& parameter_list() const { return list_; }

  // Zeros, for finding out what a microbatch takes.
  UNetInputs blank_inputs(Device& device, int64_t count) const;

  // Both are collective. A rank with no inputs serves its shards, and gets an absent tensor.
  Tensor predict(const Parameters& parameters, const std::optional<UNetInputs>& inputs) const;
  // Adds to the sharded gradients, or in the first round sets them. `loss_gradient` maps the
  // prediction to its gradient.
  void backpropagate(const Parameters& parameters, const std::optional<UNetInputs>& inputs,
                     const Round& round,
                     const std::function<Tensor(const Tensor&)>& loss_gradient) const;

  // What flows from layer to layer.
  struct Flow {
    UNetInputs inputs;
    Value hidden;
    Conditions conditions;
    std::vector<Value> skips;
  };
  using Layer = std::function<void(Tape&, Flow&)>;
  using Unit = std::vector<Layer>;

 private:
  // Leaves the last unit acquired, and the tape's length before each unit in `starts`.
  Value forward(Tape& tape, const std::optional<UNetInputs>& inputs,
                std::vector<size_t>& starts) const;
  int last_unit() const { return static_cast<int>(units_.size()) - 1; }

  UNetConfig config_;
  ParameterList list_;
  std::vector<Unit> units_;
};

}  // namespace train

// The residual blocks of diffusers' UNets, under its names.
#pragma once

#include "train/model/layers.hpp"
#include "train/model/unet_config.hpp"

namespace train {

struct Conditions {
  Value embedding;  // of timestep and class, after its activation
  Value text;
};

using Block = std::function<Value(Tape&, const Value& x, const Conditions&)>;

GroupNorm activated_norm(ParameterList& list, const std::string& name, const UNetConfig& config,
                         int64_t channels);

// ResnetBlock2D.
Block resnet_block(ParameterList& list, const std::string& name, const UNetConfig& config,
                   int64_t inputs, int64_t outputs);
// UNet2DModel's attention among the pixels.
Block attention_block(ParameterList& list, const std::string& name, const UNetConfig& config,
                      const UNetConfig::Level& level, int groups);
// Transformer2DModel, which attends to the text too.
Block transformer_block(ParameterList& list, const std::string& name, const UNetConfig& config,
                        const UNetConfig::Level& level);

}  // namespace train

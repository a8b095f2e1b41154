// Checks that a model fits its data, and gives it what it leaves to the data.
#pragma once

#include "train/data/dataset.hpp"
#include "train/run/train_config.hpp"

namespace train {

const UNetConfig& fit_model(TrainConfig& config, const Dataset& data);
// Checks a cache's VAE against its latents, and tells of a model that comes with another.
void check_encoder(const TrainConfig& config, const LatentCache& latents);

}  // namespace train

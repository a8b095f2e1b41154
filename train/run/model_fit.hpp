// Checks that a model fits its data, and gives it what it leaves to the data.
#pragma once

#include "train/data/dataset.hpp"
#include "train/run/train_config.hpp"

namespace train {

const UNetConfig& fit_model(TrainConfig& config, const Dataset& data);
// Tells of a model that was trained with another, by its stamp or else by its config. The model
// then has the cache's.
void check_text_encoder(ModelFolder& model, const fs::path& cache, const TextCache& texts);
// Checks a cache's VAE against its latents, and tells of a model that comes with another.
void check_encoder(const TrainConfig& config, const LatentCache& latents);

}  // namespace train

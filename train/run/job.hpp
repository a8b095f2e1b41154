// A training job, with everything read and checked that can be before the ranks start.
#pragma once

#include "train/data/examples.hpp"
#include "train/diffusion/sampler.hpp"
#include "train/run/checkpoints.hpp"
#include "train/run/train_config.hpp"
#include "train/vae/vae_folder.hpp"

namespace train {

struct Job {
  // If it `writes`, it locks `out`, and changes nothing there until all checks have passed.
  Job(TrainConfig given, bool writes);

  // What ranks that were started apart must agree on.
  std::string settings() const;

  TrainConfig config;
  Dataset training;
  std::optional<Dataset> held_out;
  UNet unet;
  Framing framing;
  Schedule schedule;
  SampleRequest grid;
  std::unique_ptr<VaeFolder> decoder;  // if there are latents to decode
  Recipe recipe;
  Checkpoints checkpoints;
  std::optional<Checkpoint> start;
  std::optional<FolderLock> lock;
};

}  // namespace train

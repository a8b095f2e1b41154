// Deterministic DDIM sampling with classifier-free guidance.
#pragma once

#include <optional>

#include "train/diffusion/schedule.hpp"
#include "train/model/unet.hpp"

namespace train {

struct SampleRequest {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<int64_t> labels;  // one a column; empty for an unconditional model
  int64_t steps = 0;
  double guidance = 1;         // 1: none
  int64_t no_class_label = 0;  // read only with guidance
  uint64_t seed = 0;
  int64_t microbatch = 16;
};

// A column a class, up to 16 of them; or 8 columns if the model has no classes.
SampleRequest default_grid(const UNetConfig& config, std::optional<int64_t> no_class_label);

struct Samples {
  Shape shape;  // [N,C,H,W], row by row
  std::vector<float> noise, pixels;
  std::vector<int64_t> labels;
};

// Collective. A picture depends on the seed, its place in the grid and its label alone.
Samples draw_samples(const UNet& unet, const Parameters& parameters, const Schedule& schedule,
                     const SampleRequest& request);

}  // namespace train

// Deterministic sampling with classifier-free guidance.
#pragma once

#include <optional>

#include "train/data/text_cache.hpp"
#include "train/device/rounds.hpp"
#include "train/diffusion/schedule.hpp"
#include "train/model/unet.hpp"

namespace train {

struct SampleRequest {
  int64_t rows = 0;
  int64_t columns = 0;
  // One a column, of the kind that the model takes.
  std::vector<int64_t> labels;
  std::vector<std::string> prompts;
  const TextCache* texts = nullptr;  // has the prompts
  int64_t no_class_label = 0;        // read only with guidance

  Solver solver = Solver::ddim;
  int64_t steps = 0;
  double guidance = 1;  // 1: none
  uint64_t seed = 0;
  int64_t microbatch = 16;

  Span all() const { return {0, rows * columns}; }
};

// A column a class, up to 16 of them; or 8 columns if the model has no classes.
SampleRequest default_grid(const UNetConfig& config, std::optional<int64_t> no_class_label);
// A column a prompt. With none, it takes up to 16 of the cache's, or else 4 captions.
SampleRequest prompt_grid(const TextCache& texts, std::vector<std::string> prompts);

struct Samples {
  Shape shape;  // [N,C,H,W], row by row
  std::vector<float> noise, values;
};

// Collective. A picture depends on the seed, its place in the grid and its condition alone.
Samples draw_samples(const UNet& unet, const Parameters& parameters, const Schedule& schedule,
                     const SampleRequest& request, Span places, const Pause& pause);

}  // namespace train

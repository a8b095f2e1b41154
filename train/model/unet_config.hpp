// The configs of diffusers' UNet2DModel and UNet2DConditionModel, as far as halotile implements
// them.
#pragma once

#include <vector>

#include "train/files/settings.hpp"

namespace train {

struct UNetConfig {
  struct Level {
    int64_t channels;
    bool attends_down, attends_up;
    int64_t heads, transformer_layers;
  };

  int64_t height = 0, width = 0;  // 0 if the config leaves them to the data
  int64_t channels = 0;           // of the pictures
  std::vector<Level> levels;      // from the largest
  int64_t layers_per_block = 0;
  bool has_middle = true, middle_attends = true;
  int groups = 0, middle_attention_groups = 0;
  double norm_eps = 0;
  bool pads_downsampling_evenly = true;
  int64_t embedding_width = 0;
  int64_t frequency_shift = 0;
  bool cosines_first = true;

  // UNet2DModel's.
  int64_t head_dim = 0;     // 0: one head
  int64_t class_count = 0;  // 0: unconditional

  // UNet2DConditionModel's.
  int64_t text_width = 0;
  int64_t text_length = 77;  // CLIP's, until the data says
  bool projects_linearly = false;
  bool upcasts_attention = false;  // only kept: our scores are always fp32

  // Refuses, by name, an option that is unknown or not implemented.
  static UNetConfig read(Settings settings);
  Json to_json() const;

  bool takes_text() const { return text_width > 0; }
  const char* class_name() const;
  // Each level but the last halves the picture.
  int64_t size_multiple() const { return int64_t{1} << (levels.size() - 1); }
};

}  // namespace train

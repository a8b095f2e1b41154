// A model as diffusers keeps it: a pipeline folder, a UNet folder, or a bare config.json.
#pragma once

#include <optional>

#include "train/diffusion/schedule.hpp"
#include "train/model/unet_config.hpp"

namespace train {

struct ModelFolder {
  UNetConfig unet;
  std::optional<ScheduleConfig> schedule;  // from a pipeline folder
  fs::path weights;                        // empty for a bare config
  std::optional<int64_t> no_class_label;   // if halotile trained it for guidance

  static ModelFolder read(const fs::path& path);
  static fs::path weights_in(const fs::path& pipeline);
  // Writes a pipeline folder with a copy of the weights. Each file is replaced atomically.
  void write(const fs::path& folder) const;
};

}  // namespace train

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
  fs::path cache;            // that it was trained from, which has its VAE and its texts
  std::string text_encoder;  // the maker of those texts

  static ModelFolder read(const fs::path& path);
  static fs::path weights_in(const fs::path& pipeline);
  // 1 for a model that cannot be guided.
  double usual_guidance() const { return unet.takes_text() ? 7.5 : no_class_label ? 2 : 1; }
  int64_t usual_rows() const { return unet.takes_text() ? 2 : 8; }

  // Writes a pipeline folder with a copy of the weights. Each file is replaced atomically.
  void write(const fs::path& folder) const;
  // The cache's VAE, text encoder and tokenizer, from the cache's folder.
  std::vector<fs::path> companion_files() const;
  void copy_companions(const fs::path& folder) const;
  // That of the class in `write`.
  Json schedule_json() const;
};

}  // namespace train

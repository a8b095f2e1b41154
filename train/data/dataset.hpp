// Pictures of one size with optional class labels, held in memory.
#pragma once

#include <optional>
#include <vector>

#include "train/base/shape.hpp"
#include "train/files/file.hpp"

namespace train {

struct Dataset {
  fs::path source;
  Shape shape;  // [N,H,W,C]
  std::vector<uint8_t> pixels;
  std::vector<uint8_t> labels;  // empty if they were not asked for

  int64_t size() const { return shape[0]; }
  int64_t picture_elements() const { return shape[1] * shape[2] * shape[3]; }
  // Changes if any pixel or label does.
  std::string fingerprint() const;
};

// `data` is an IDX file of pictures, or a folder with one whose name has "train" and "images".
fs::path find_training_pictures(const fs::path& data);
// The file beside it with "t10k" or "test" in place of "train".
std::optional<fs::path> find_held_out_pictures(const fs::path& training);

// Labels come from the file beside it with "labels" in place of "images".
Dataset load_dataset(const fs::path& pictures, bool with_labels);

}  // namespace train

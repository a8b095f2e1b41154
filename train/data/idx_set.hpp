// Pictures of one size in an IDX file, with their labels in another, held in memory.
#pragma once

#include <optional>
#include <vector>

#include "train/base/shape.hpp"
#include "train/files/file.hpp"

namespace train {

struct IdxSet {
  Shape shape;  // [N,H,W,C]
  std::vector<uint8_t> pixels;
  std::vector<uint8_t> labels;  // empty if they were not asked for
};

// `data` itself if it is a file; in a folder, the one whose name has "train" and "images".
std::optional<fs::path> find_idx_pictures(const fs::path& data);
// The file beside it with "t10k" or "test" in place of "train".
std::optional<fs::path> find_held_out_idx(const fs::path& training);

// Labels come from the file beside it with "labels" in place of "images".
bool has_idx_labels(const fs::path& pictures);
IdxSet load_idx_set(const fs::path& pictures, bool with_labels);

}  // namespace train

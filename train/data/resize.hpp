// Fits a picture to the size that a model takes.
#pragma once

#include "train/data/picture.hpp"

namespace train {

// Where the crop lies in what is left over, from 0 to 1, and whether left and right are swapped.
struct Crop {
  double position = 0.5;
  bool is_flipped = false;
};

// Scales the picture to cover `size`, with an antialiasing Lanczos filter, and crops the rest. The
// result is [H,W,channels] in -1..1. `channels` is the picture's, or 1 for its luma.
std::vector<float> fit_picture(const Picture& picture, Size size, int64_t channels, Crop crop = {});

// From [H,W,channels] to [channels,H,W].
std::vector<float> as_planes(const std::vector<float>& pixels, int64_t channels);

}  // namespace train

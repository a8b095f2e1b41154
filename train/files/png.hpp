// PNG files of any size, a row at a time. Values are in -1..1.
#pragma once

#include <functional>

#include "train/files/file.hpp"

namespace train {

inline bool fits_png(int64_t channels) { return channels == 1 || channels == 3; }

struct PictureSize {
  int64_t channels, height, width;
};

// Gives `place` the size, and fills the [C,H,W] array that it returns. Grey is repeated over
// three channels, and transparency is blended over white. `channels` is 1, for grey files only,
// or 3.
void read_png(const fs::path& path, int64_t channels,
              const std::function<float*(PictureSize)>& place);

// Of 1 or 3 channels, whose planes lie `plane_stride` apart. Values are clamped.
void write_png(const fs::path& path, const float* pixels, PictureSize size, int64_t plane_stride);

}  // namespace train

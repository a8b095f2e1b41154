// PNG files of any size, a row at a time.
#pragma once

#include <functional>

#include "train/files/file.hpp"

namespace train {

inline bool fits_png(int64_t channels) { return channels == 1 || channels == 3; }

struct PictureSize {
  int64_t channels, height, width;
};

struct PngReader {
  int64_t most_pixels;
  // With 1 channel for a grey file, and otherwise 3.
  std::function<void(PictureSize)> on_size;
  // From the top. A row is RGB in 0..1, whatever the file, with transparency blended over white.
  std::function<void(int64_t y, std::span<const float> row)> on_row;

  // Returns the file's EXIF data, if it has any. Throws the reason why it cannot be read.
  std::string read(std::FILE* file) const;
};

// Throws the reason, from a picture's header, why it is too large.
void require_at_most(int64_t most_pixels, int64_t width, int64_t height);

// Of 1 or 3 channels, whose planes lie `plane_stride` apart. Values are clamped to -1..1.
void write_png(const fs::path& path, const float* pixels, PictureSize size, int64_t plane_stride);

}  // namespace train

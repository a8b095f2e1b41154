#include "train/files/picture_grid.hpp"

#include <algorithm>

namespace train {

void write_picture_grid(const fs::path& path, const std::vector<float>& pixels, const Shape& shape,
                        int64_t columns) {
  constexpr int64_t kGap = 2;
  constexpr int64_t kSmallestSide = 64;
  constexpr float kGapShade = -0.25F;
  const int64_t channels = shape[1];
  const int64_t height = shape[2];
  const int64_t width = shape[3];
  const int64_t zoom = (kSmallestSide - 1) / std::max(height, width) + 1;
  const int64_t cell_height = height * zoom + kGap;
  const int64_t cell_width = width * zoom + kGap;
  const int64_t grid_height = divide_up(shape[0], columns) * cell_height + kGap;
  const int64_t grid_width = columns * cell_width + kGap;

  std::vector<float> grid(grid_height * grid_width * channels, kGapShade);
  for (int64_t plane = 0; plane < shape[0] * channels; ++plane) {
    const int64_t top = plane / channels / columns * cell_height + kGap;
    const int64_t left = plane / channels % columns * cell_width + kGap;
    for (int64_t y = 0; y < height * zoom; ++y) {
      for (int64_t x = 0; x < width * zoom; ++x) {
        grid[(plane % channels * grid_height + top + y) * grid_width + left + x] =
            pixels[(plane * height + y / zoom) * width + x / zoom];
      }
    }
  }
  write_png(path, grid.data(), {channels, grid_height, grid_width}, grid_height * grid_width);
}

}  // namespace train

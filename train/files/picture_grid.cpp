#include "train/files/picture_grid.hpp"

#include <png.h>

#include <algorithm>
#include <cmath>

namespace train {

void write_picture_grid(const fs::path& path, const std::vector<float>& pixels, const Shape& shape,
                        int64_t columns) {
  constexpr int64_t kGap = 2;
  constexpr int64_t kSmallestSide = 64;
  constexpr uint8_t kGapShade = 96;
  const int64_t channels = shape[1];
  const int64_t height = shape[2];
  const int64_t width = shape[3];
  const int64_t zoom = (kSmallestSide - 1) / std::max(height, width) + 1;
  const int64_t cell_height = height * zoom + kGap;
  const int64_t cell_width = width * zoom + kGap;
  const int64_t grid_height = (shape[0] + columns - 1) / columns * cell_height + kGap;
  const int64_t grid_width = columns * cell_width + kGap;

  std::vector<uint8_t> grid(grid_height * grid_width * channels, kGapShade);
  for (int64_t plane = 0; plane < shape[0] * channels; ++plane) {
    const int64_t top = plane / channels / columns * cell_height + kGap;
    const int64_t left = plane / channels % columns * cell_width + kGap;
    for (int64_t y = 0; y < height * zoom; ++y) {
      for (int64_t x = 0; x < width * zoom; ++x) {
        const float value = pixels[(plane * height + y / zoom) * width + x / zoom];
        grid[((top + y) * grid_width + left + x) * channels + plane % channels] =
            static_cast<uint8_t>(std::lround((std::clamp(value, -1.F, 1.F) + 1) * 127.5F));
      }
    }
  }

  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(grid_width),
                  .height = static_cast<png_uint_32>(grid_height),
                  .format = channels == 1 ? PNG_FORMAT_GRAY : png_uint_32{PNG_FORMAT_RGB}};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string encoded(size, '\0');
  if (png_image_write_to_memory(&image, encoded.data(), &size, 0, grid.data(), 0, nullptr) == 0)
    fail("could not encode ", path, ": ", image.message);
  encoded.resize(size);
  write_file(path, encoded);
}

}  // namespace train

// Decoded pictures.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace train {

struct Size {
  int64_t width = 0, height = 0;
  auto operator<=>(const Size&) const = default;
};

struct Picture {
  Size size;
  int64_t channels = 3;
  std::vector<uint8_t> levels;  // [H,W,C]
};

constexpr int64_t kMostPicturePixels = int64_t{1} << 27;

// From a PNG, JPEG or WebP file's bytes, whatever its name: upright, RGB, and blended over white.
// Each throws the reason why the picture is not whole.
Picture decode_picture(std::string_view bytes);
// Cheaper, but it reads all the data too.
Size check_picture(std::string_view bytes);

// From 1 to 8; 1, which is upright, if the data has none or is damaged.
int exif_orientation(std::string_view exif);

}  // namespace train

#include "train/files/png.hpp"

#include <png.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "train/base/error.hpp"

namespace train {
namespace {

constexpr int64_t kLongestSide = 65536;
constexpr int64_t kMostInterlacedPixels = int64_t{1} << 26;  // which are all held at once

// libpng leaves a failed call by longjmp, so each is made from a frame that owns nothing.
class Codec {
 public:
  explicit Codec(bool reads)
      : reads_(reads),
        png((reads ? png_create_read_struct : png_create_write_struct)(
            PNG_LIBPNG_VER_STRING, this, stop, [](png_structp, png_const_charp) {})),
        info(png_create_info_struct(png)) {
    if (info == nullptr) throw std::bad_alloc();
  }
  ~Codec() {
    reads_ ? png_destroy_read_struct(&png, &info, nullptr) : png_destroy_write_struct(&png, &info);
  }
  Codec(const Codec&) = delete;
  Codec& operator=(const Codec&) = delete;

  template <class Calls>
  void call(const Calls& calls) {
    if (setjmp(png_jmpbuf(png)) == 0) return calls();
    fail(reads_ ? "is damaged, cut short or not a PNG: " : "could not encode a PNG: ", reason_);
  }

 private:
  static void stop(png_structp png, png_const_charp reason) {
    static_cast<Codec*>(png_get_error_ptr(png))->reason_ = reason;
    png_longjmp(png, 1);
  }

  bool reads_;
  std::string reason_;

 public:
  png_structp png;
  png_infop info;
};

// From big-endian 16-bit RGBA.
void unpack_row(const uint8_t* row, std::span<float> rgb) {
  const auto level = [&](size_t x, size_t channel) {
    const uint8_t* bytes = row + 2 * (4 * x + channel);
    return static_cast<float>(bytes[0] << 8 | bytes[1]) / 65535;
  };
  for (size_t x = 0; x < rgb.size() / 3; ++x) {
    const float alpha = level(x, 3);
    for (size_t channel = 0; channel < 3; ++channel)
      rgb[3 * x + channel] = level(x, channel) * alpha + (1 - alpha);
  }
}

}  // namespace

void require_at_most(int64_t most_pixels, int64_t width, int64_t height) {
  if (std::max(width, height) > kLongestSide || width * height > most_pixels)
    fail("is ", width, "x", height, ", but the limits are ", kLongestSide, " a side and ",
         most_pixels, " pixels");
}

std::string PngReader::read(std::FILE* file) const {
  Codec codec(true);
  codec.call([&] {
    png_init_io(codec.png, file);
    png_set_user_limits(codec.png, INT32_MAX, INT32_MAX);  // ours have a clearer message
    png_read_info(codec.png, codec.info);
  });
  const int64_t height = png_get_image_height(codec.png, codec.info);
  const int64_t width = png_get_image_width(codec.png, codec.info);
  const bool is_interlaced = png_get_interlace_type(codec.png, codec.info) != PNG_INTERLACE_NONE;
  require_at_most(is_interlaced ? std::min(most_pixels, kMostInterlacedPixels) : most_pixels, width,
                  height);
  on_size({(png_get_color_type(codec.png, codec.info) & PNG_COLOR_MASK_COLOR) == 0 ? 1 : 3, height,
           width});

  int passes = 1;
  codec.call([&] {
    png_set_expand_16(codec.png);
    png_set_gray_to_rgb(codec.png);
    png_set_add_alpha(codec.png, 0xffff, PNG_FILLER_AFTER);
    passes = png_set_interlace_handling(codec.png);
    png_read_update_info(codec.png, codec.info);
  });
  std::vector<uint8_t> rows(8 * width * (is_interlaced ? height : 1));
  std::vector<float> rgb(3 * width);
  for (int pass = 1; pass <= passes; ++pass) {
    for (int64_t y = 0; y < height; ++y) {
      uint8_t* row = &rows[is_interlaced ? 8 * width * y : 0];
      codec.call([&] { png_read_row(codec.png, row, nullptr); });
      if (pass < passes) continue;
      unpack_row(row, rgb);
      on_row(y, rgb);
    }
  }
  png_uint_32 exif_bytes = 0;
  png_bytep exif = nullptr;
  codec.call([&] {
    png_read_end(codec.png, codec.info);
    png_get_eXIf_1(codec.png, codec.info, &exif_bytes, &exif);
  });
  return {exif, exif + exif_bytes};
}

void write_png(const fs::path& path, const float* pixels, PictureSize size, int64_t plane_stride) {
  AtomicFile file(path);
  Codec codec(false);
  std::string encoded;
  const auto keep = [](png_structp png, png_bytep data, size_t count) {
    static_cast<std::string*>(png_get_io_ptr(png))
        ->append(reinterpret_cast<const char*>(data), count);
  };
  const auto emit = [&](const auto& calls) {
    codec.call(calls);
    file.write(std::as_bytes(std::span(encoded)));
    encoded.clear();
  };
  emit([&] {
    png_set_write_fn(codec.png, &encoded, keep, [](png_structp) {});
    png_set_IHDR(codec.png, codec.info, size.width, size.height, 8,
                 size.channels == 1 ? PNG_COLOR_TYPE_GRAY : PNG_COLOR_TYPE_RGB, PNG_INTERLACE_NONE,
                 PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
    png_write_info(codec.png, codec.info);
  });
  std::vector<uint8_t> row(size.width * size.channels);
  for (int64_t y = 0; y < size.height; ++y) {
    for (int64_t channel = 0; channel < size.channels; ++channel)
      for (int64_t x = 0; x < size.width; ++x)
        row[x * size.channels + channel] = static_cast<uint8_t>(std::lround(
            (std::clamp(pixels[channel * plane_stride + y * size.width + x], -1.F, 1.F) + 1) *
            127.5F));
    emit([&] { png_write_row(codec.png, row.data()); });
  }
  emit([&] { png_write_end(codec.png, nullptr); });
  file.commit();
}

}  // namespace train

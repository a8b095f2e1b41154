#include "train/files/png.hpp"

#include <png.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "train/base/error.hpp"

namespace train {
namespace {

constexpr uint32_t kLongestSide = 65536;
constexpr int64_t kMostPixels = int64_t{1} << 30, kMostInterlacedPixels = int64_t{1} << 26;

// libpng leaves a failed call by longjmp, so each is made from a frame that owns nothing.
class Codec {
 public:
  Codec(const fs::path& path, bool reads)
      : path_(path),
        reads_(reads),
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
    if (reads_) fail(path_, " is damaged, cut short or not a PNG: ", reason_);
    fail("could not encode ", path_, ": ", reason_);
  }

 private:
  static void stop(png_structp png, png_const_charp reason) {
    static_cast<Codec*>(png_get_error_ptr(png))->reason_ = reason;
    png_longjmp(png, 1);
  }

  const fs::path& path_;
  bool reads_;
  std::string reason_;

 public:
  png_structp png;
  png_infop info;
};

// From big-endian 16-bit RGBA.
void unpack_row(const uint8_t* row, PictureSize size, float* to) {
  const auto level = [&](int64_t x, int64_t channel) {
    const uint8_t* bytes = row + 2 * (4 * x + channel);
    return static_cast<float>(bytes[0] << 8 | bytes[1]) / 65535;
  };
  for (int64_t channel = 0; channel < size.channels; ++channel)
    for (int64_t x = 0; x < size.width; ++x)
      to[channel * size.height * size.width + x] =
          2 * (level(x, channel) * level(x, 3) + (1 - level(x, 3))) - 1;
}

}  // namespace

void read_png(const fs::path& path, int64_t channels,
              const std::function<float*(PictureSize)>& place) {
  const File file = open_file(path, "rb");
  Codec codec(path, true);
  int passes = 1;
  bool is_grey = false;
  codec.call([&] {
    png_init_io(codec.png, file.get());
    png_read_info(codec.png, codec.info);
    is_grey = (png_get_color_type(codec.png, codec.info) & PNG_COLOR_MASK_COLOR) == 0;
    png_set_expand_16(codec.png);
    png_set_gray_to_rgb(codec.png);
    png_set_add_alpha(codec.png, 0xffff, PNG_FILLER_AFTER);
    passes = png_set_interlace_handling(codec.png);
    png_read_update_info(codec.png, codec.info);
  });
  const PictureSize size{channels, png_get_image_height(codec.png, codec.info),
                         png_get_image_width(codec.png, codec.info)};
  const int64_t most = passes > 1 ? kMostInterlacedPixels : kMostPixels;
  if (std::max(size.height, size.width) > kLongestSide || size.height * size.width > most)
    fail(path, " is ", size.width, "x", size.height, ", but the limits",
         passes > 1 ? " for an interlaced PNG" : "", " are ", kLongestSide, " a side and ", most,
         " pixels");
  if (channels == 1 && !is_grey)
    fail(path, " is in colour, but the model takes 1 channel; make it grey");

  float* pixels = place(size);
  const int64_t row_bytes = 8 * size.width;
  std::vector<uint8_t> rows(row_bytes * (passes > 1 ? size.height : 1));
  for (int pass = 1; pass <= passes; ++pass) {
    for (int64_t y = 0; y < size.height; ++y) {
      uint8_t* row = &rows[passes > 1 ? y * row_bytes : 0];
      codec.call([&] { png_read_row(codec.png, row, nullptr); });
      if (pass == passes) unpack_row(row, size, pixels + y * size.width);
    }
  }
}

void write_png(const fs::path& path, const float* pixels, PictureSize size, int64_t plane_stride) {
  AtomicFile file(path);
  Codec codec(path, false);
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

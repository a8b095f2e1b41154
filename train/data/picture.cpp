#include "train/data/picture.hpp"

#include <webp/demux.h>

#include <algorithm>
#include <cmath>
#include <csetjmp>
#include <cstdio>
#include <memory>
// These need <cstdio> first.
#include <jerror.h>
#include <jpeglib.h>

#include "train/base/error.hpp"
#include "train/files/png.hpp"

namespace train {
namespace {

// As it is stored. When it is only checked, it may have no levels.
struct Stored {
  Picture picture;
  int orientation = 1;

  bool is_on_its_side() const { return orientation > 4; }
  Size upright_size() const {
    return is_on_its_side() ? Size{picture.size.height, picture.size.width} : picture.size;
  }
};

Stored decode_png(std::string_view bytes, bool only_checks) {
  Stored stored;
  Picture& picture = stored.picture;
  const auto keep_row = [&](int64_t, std::span<const float> rgb) {
    if (only_checks) return;
    for (const float level : rgb)
      picture.levels.push_back(static_cast<uint8_t>(std::lround(255 * level)));
  };
  const File file(fmemopen(const_cast<char*>(bytes.data()), bytes.size(), "rb"));
  if (!file) throw std::bad_alloc();
  const PngReader reader{kMostPicturePixels,
                         [&](PictureSize size) {
                           picture.size = {size.width, size.height};
                         },
                         keep_row};
  stored.orientation = exif_orientation(reader.read(file.get()));
  return stored;
}

// libjpeg leaves a failed call by longjmp, so each is made from a frame that owns nothing.
class JpegReader {
 public:
  JpegReader() {
    jpeg.err = jpeg_std_error(&errors_);
    jpeg.client_data = this;
    errors_.error_exit = stop;
    errors_.emit_message = warn;
    call([&] { jpeg_create_decompress(&jpeg); });
  }
  ~JpegReader() { jpeg_destroy_decompress(&jpeg); }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;

  template <class Calls>
  void call(const Calls& calls) {
    if (setjmp(way_out_) == 0) return calls();
    fail("is a damaged JPEG, or was cut short: ", reason_);
  }

  jpeg_decompress_struct jpeg{};

 private:
  static void stop(j_common_ptr jpeg) {
    auto& self = *static_cast<JpegReader*>(jpeg->client_data);
    jpeg->err->format_message(jpeg, self.reason_);
    std::longjmp(self.way_out_, 1);
  }

  // libjpeg only warns of missing data, and makes it grey. These few leave the picture whole.
  static void warn(j_common_ptr jpeg, int level) {
    constexpr int kHarmless[] = {JWRN_ADOBE_XFORM, JWRN_EXTRANEOUS_DATA, JWRN_JFIF_MAJOR,
                                 JWRN_NOT_SEQUENTIAL};
    if (level < 0 && std::ranges::count(kHarmless, jpeg->err->msg_code) == 0) stop(jpeg);
  }

  jpeg_error_mgr errors_{};
  std::jmp_buf way_out_{};
  char reason_[JMSG_LENGTH_MAX]{};
};

Stored decode_jpeg(std::string_view bytes, bool only_checks) {
  JpegReader reader;
  jpeg_decompress_struct& jpeg = reader.jpeg;
  reader.call([&] {
    jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&jpeg, TRUE);
  });
  require_at_most(kMostPicturePixels, jpeg.image_width, jpeg.image_height);
  Stored stored{{{jpeg.image_width, jpeg.image_height}}};
  for (auto* marker = jpeg.marker_list; marker != nullptr && stored.orientation == 1;
       marker = marker->next)
    if (const std::string_view data(reinterpret_cast<char*>(marker->data), marker->data_length);
        data.starts_with("Exif"))
      stored.orientation = exif_orientation(data);

  const bool has_inks = jpeg.num_components == 4;
  jpeg.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
  jpeg.scale_denom = only_checks ? 8 : 1;
  reader.call([&] { jpeg_start_decompress(&jpeg); });
  std::vector<uint8_t> row(size_t{jpeg.output_width} * jpeg.output_components);
  std::vector<uint8_t>& levels = stored.picture.levels;
  while (jpeg.output_scanline < jpeg.output_height) {
    JSAMPROW start = row.data();
    reader.call([&] { jpeg_read_scanlines(&jpeg, &start, 1); });
    if (only_checks) continue;
    if (!has_inks) levels.insert(levels.end(), row.begin(), row.end());
    // Adobe's files, which nearly all are, hold the light that each ink leaves.
    const auto light = [&](size_t at) {
      return jpeg.saw_Adobe_marker != 0 ? row[at] : 255 - row[at];
    };
    for (size_t at = 0; has_inks && at < row.size(); at += 4)
      for (size_t ink = 0; ink < 3; ++ink)
        levels.push_back(static_cast<uint8_t>((light(at + ink) * light(at + 3) + 127) / 255));
  }
  return stored;
}

// Of an animation, the first frame.
Stored decode_webp(std::string_view bytes) {
  const auto require = [](bool is_sound) {
    if (!is_sound) fail("is a damaged WebP, or was cut short");
  };
  const WebPData data{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> parts(WebPDemux(&data),
                                                                       WebPDemuxDelete);
  require(parts != nullptr);
  Stored stored{{{WebPDemuxGetI(parts.get(), WEBP_FF_CANVAS_WIDTH),
                  WebPDemuxGetI(parts.get(), WEBP_FF_CANVAS_HEIGHT)}}};
  const auto [width, height] = stored.picture.size;
  require_at_most(kMostPicturePixels, width, height);
  if (WebPChunkIterator exif; WebPDemuxGetChunk(parts.get(), "EXIF", 1, &exif) != 0)
    stored.orientation =
        exif_orientation({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});

  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  uint8_t* rgba = nullptr;
  int milliseconds = 0;
  require(decoder != nullptr && WebPAnimDecoderGetNext(decoder.get(), &rgba, &milliseconds) != 0);
  stored.picture.levels.reserve(3 * width * height);
  for (const uint8_t* pixel = rgba; pixel < rgba + 4 * width * height; pixel += 4)
    for (int channel = 0; channel < 3; ++channel)
      stored.picture.levels.push_back(
          static_cast<uint8_t>((pixel[channel] * pixel[3] + 127) / 255 + 255 - pixel[3]));
  return stored;
}

Stored decode(std::string_view bytes, bool only_checks) {
  if (bytes.empty()) fail("is empty");
  if (bytes.starts_with("\x89PNG")) return decode_png(bytes, only_checks);
  if (bytes.starts_with("\xff\xd8")) return decode_jpeg(bytes, only_checks);
  if (bytes.starts_with("RIFF")) return decode_webp(bytes);
  fail("is not a PNG, JPEG or WebP file; convert it to one");
}

}  // namespace

Size check_picture(std::string_view bytes) { return decode(bytes, true).upright_size(); }

Picture decode_picture(std::string_view bytes) {
  Stored stored = decode(bytes, false);
  if (stored.orientation == 1) return std::move(stored.picture);
  // Which of the stored picture's directions run backwards.
  const int turn = stored.orientation;
  const bool flips_x = turn == 2 || turn == 3 || turn == 7 || turn == 8;
  const bool flips_y = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  const auto [width, height] = stored.picture.size;
  Picture upright{stored.upright_size(), 3, std::vector<uint8_t>(stored.picture.levels.size())};
  auto out = upright.levels.begin();
  for (int64_t row = 0; row < upright.size.height; ++row) {
    for (int64_t column = 0; column < upright.size.width; ++column) {
      const int64_t x = stored.is_on_its_side() ? row : column,
                    y = stored.is_on_its_side() ? column : row;
      const int64_t pixel = (flips_y ? height - 1 - y : y) * width + (flips_x ? width - 1 - x : x);
      out = std::copy_n(&stored.picture.levels[3 * pixel], 3, out);
    }
  }
  return upright;
}

}  // namespace train

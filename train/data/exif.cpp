// EXIF data is a TIFF file, of which only one entry of the first directory matters here.
#include "train/data/picture.hpp"

namespace train {

int exif_orientation(std::string_view exif) {
  constexpr uint64_t kOrientation = 0x112, kEntryBytes = 12;
  if (exif.starts_with(std::string_view("Exif\0\0", 6))) exif.remove_prefix(6);
  const bool is_big_endian = exif.starts_with("MM");
  const auto number = [&](uint64_t at, uint64_t bytes) {
    uint64_t value = 0;
    for (uint64_t i = 0; i < bytes && at + bytes <= exif.size(); ++i)
      value = value << 8 | static_cast<uint8_t>(exif[at + (is_big_endian ? i : bytes - 1 - i)]);
    return value;
  };
  const uint64_t directory = number(4, 4), entries = number(directory, 2);
  for (uint64_t entry = 0; entry < entries; ++entry) {
    const uint64_t at = directory + 2 + entry * kEntryBytes;
    if (number(at, 2) != kOrientation) continue;
    constexpr uint64_t kLong = 4;
    const uint64_t value = number(at + 8, number(at + 2, 2) == kLong ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

}  // namespace train

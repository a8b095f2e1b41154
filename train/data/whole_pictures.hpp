#pragma once

#include "train/data/listing.hpp"

namespace train {

constexpr int64_t kMostPictureMib = 512;

// Reads each picture, on all cores, and gives it its size and checksum. Names every file that it
// leaves out, and then fails unless it `skips_bad_files`.
std::vector<Sample> whole_pictures(Listing listing, bool skips_bad_files);

}  // namespace train

// Finds the pictures in a folder or in tar files, with their captions and labels.
#pragma once

#include <vector>

#include "train/data/metadata.hpp"
#include "train/data/picture.hpp"
#include "train/files/file.hpp"

namespace train {

// A file, or a member of a tar file.
struct Place {
  std::string path;
  int64_t offset = 0, bytes = -1;  // -1 is the whole file

  // Throws the reason why it cannot, such as that there are more than `most_mib`.
  std::string read(int64_t most_mib) const;
};

struct Sample {
  std::string key;  // its path in the folder, or its name in a tar file
  Place place;
  Description description;
  Size size;  // upright; this and the checksum are unknown until it is checked
  uint32_t crc32 = 0;
  int64_t row = 0;  // in a cache

  std::string name() const;  // for messages
};

struct Listing {
  std::vector<Sample> samples;
  std::vector<std::string> problems;   // each names a file that is left out, and says why
  std::vector<std::string> strangers;  // files that are named like neither pictures nor text
};

bool is_tar(const fs::path& path);

// In the order of their paths. Nothing inside `ignored` is listed.
Listing list_pictures(const fs::path& path, const fs::path& ignored);

}  // namespace train

// Lists a tar file: POSIX's, with GNU's and pax's long names and large sizes.
#pragma once

#include <vector>

#include "train/files/file.hpp"

namespace train {

struct TarMember {
  std::string name;
  int64_t offset, bytes;
};

struct TarListing {
  std::vector<TarMember> files;  // each is whole
  std::string damage;            // why the list ends early, if it does
};

TarListing list_tar(std::FILE* file);

}  // namespace train

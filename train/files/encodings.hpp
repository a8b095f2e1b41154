// Text as people's editors save it.
#pragma once

#include "train/files/file.hpp"

namespace train {

// For configs and manifests: at most `most_mib`, in UTF-8, or UTF-16 with a byte order mark.
// Returns UTF-8 with no mark, in which every line ends in a line feed.
std::string read_text(const fs::path& path, int most_mib = 1);

// As UTF-8 with no mark. A line that has none and is not valid UTF-8 is taken for Windows-1252.
std::string decode_typed_text(std::string bytes);

}  // namespace train

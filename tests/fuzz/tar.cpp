#include "train/data/tar.hpp"

#include <numeric>

#include "tests/fuzz/target.hpp"

namespace fuzz {
namespace {

constexpr int64_t kBlock = 512;

void try_file(std::string_view bytes) {
  const train::TarListing listing = train::list_tar(train::open_file(file_of(bytes), "rb").get());
  int64_t end = 0;
  for (const auto& [name, offset, size] : listing.files) {
    require(offset % kBlock == 0 && offset >= end + kBlock, "a member follows its own header");
    require(size >= 0 && size <= std::ssize(bytes) - offset, "a member lies inside the file");
    require(name.find('\0') == std::string::npos, "a name can be given to the system whole");
    end = offset + size;
  }
  require(!listing.damage.empty() || bytes.find(std::string(kBlock, '\0'), end) != bytes.npos,
          "a file without an end mark is damaged");
}

}  // namespace

void try_input(std::string_view input) {
  try_file(input);
  // Few mutations of a header keep its checksum right. So try it too with the checksums mended.
  std::string mended(input);
  for (int64_t at = 0; at + kBlock <= std::ssize(mended); at += kBlock) {
    if (mended[at + 155] != ' ') continue;  // as a checksum ends, and data seldom does
    mended.replace(at + 148, 8, 8, ' ');
    const auto* header = reinterpret_cast<const uint8_t*>(&mended[at]);
    std::snprintf(&mended[at + 148], 7, "%06o", std::accumulate(header, header + kBlock, 0U));
  }
  try_file(mended);
}

}  // namespace fuzz

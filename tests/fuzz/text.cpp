// Captions, metadata and EXIF. The first byte chooses the parser.
#include <iconv.h>

#include <algorithm>

#include "tests/fuzz/target.hpp"
#include "train/base/error.hpp"
#include "train/data/metadata.hpp"
#include "train/data/picture.hpp"

namespace fuzz {
namespace {

// While these are open, glibc does not load their modules again for each input.
[[maybe_unused]] const iconv_t kConverters[] = {iconv_open("UTF-8", "UTF-16"),
                                                iconv_open("UTF-8", "WINDOWS-1252")};

void check_trimmed(const std::string& text) {
  require(text.find_first_of(" \t\n") != 0 && !text.ends_with(' ') && !text.ends_with('\n'),
          "a text has no space at its ends");
}

void check(const train::Description& description) {
  check_trimmed(description.caption.value_or(""));
  require(description.label != "", "an empty label is none");
}

void check(const std::vector<train::MetadataRow>& rows, std::string_view bytes) {
  const int64_t most_lines = 1 + std::ranges::count(bytes, '\n') + std::ranges::count(bytes, '\r');
  int64_t line = 0;
  for (const train::MetadataRow& row : rows) {
    require(row.line > line && row.line <= most_lines, "a row has a line of its own");
    require(!row.file_name.empty(), "a row names a file");
    check(row.description);
    line = row.line;
  }
}

}  // namespace

void try_input(std::string_view input) try {
  if (input.empty()) return;
  const std::string_view bytes = input.substr(1);
  if (input[0] == 'c') check(train::read_csv(std::string(bytes)), bytes);
  if (input[0] == 'l') check(train::read_jsonl(std::string(bytes)), bytes);
  if (input[0] == 'j') check(train::read_description(std::string(bytes)));
  if (input[0] == 't') {
    const std::string caption = train::read_caption(std::string(bytes));
    check_trimmed(caption);
    require(caption.find('\r') == std::string::npos, "a caption's lines end in line feeds");
  }
  if (input[0] == 'e') {
    const int orientation = train::exif_orientation(bytes);
    require(orientation >= 1 && orientation <= 8, "an orientation is from 1 to 8");
  }
} catch (const train::Error&) {
  // A clean refusal.
}

}  // namespace fuzz

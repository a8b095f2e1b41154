// Captions and labels, from the files that people keep them in.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace train {

struct Description {
  std::optional<std::string> caption, label;
};

struct MetadataRow {
  int64_t line;
  std::string file_name;
  Description description;
};

// Each takes a file's bytes, and throws the reason why they cannot be read.

// Without space at its ends, and with a line feed for each kind of line end.
std::string read_caption(std::string bytes);
// One JSON object, as WebDataset keeps beside a picture.
Description read_description(std::string bytes);
std::vector<MetadataRow> read_jsonl(std::string bytes);
// With commas, semicolons or tabs, as its header has.
std::vector<MetadataRow> read_csv(std::string bytes);

}  // namespace train

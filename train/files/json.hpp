// JSON and YAML files, both read into one kind of tree.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "train/files/file.hpp"

namespace train {

using Json = nlohmann::ordered_json;

constexpr int kMaxNesting = 16;

// `source` names the text in errors. Both refuse a key that is given twice.
Json parse_json(const std::string& text, const std::string& source);
// Scalars stay text, or null: whoever reads a key knows its type, so `out: 007` keeps its zeros.
Json parse_yaml(const std::string& text, const std::string& source);

// Python writes NaN and Infinity bare, as in the config of diffusers' DPM-Solver.
std::string replace_non_finite(const std::string& text, const char* replacement);

Json read_json(const fs::path& path);
void write_json(const fs::path& path, const Json& value);
std::string json_line(const Json& value);

// What a config that we write says of its reader.
constexpr const char* kDiffusersVersion = "0.35.0";

}  // namespace train

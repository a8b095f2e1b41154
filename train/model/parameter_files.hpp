// Parameters and their optimizer state in safetensors files, whole and under diffusers' names, so
// that a file is the same whatever the number of ranks.
#pragma once

#include "train/files/safetensors.hpp"
#include "train/model/parameters.hpp"

namespace train {

// One array of every parameter, with a prefix for the names.
struct StoredArray {
  ht_shard_array array;
  std::string prefix;
};
using StoredArrays = std::vector<StoredArray>;

inline StoredArrays just_weights() { return {{HT_SHARD_VALUE, ""}}; }

SafetensorsWriter::Contents file_contents(const ParameterList& list, const StoredArrays& arrays);

// Collective; the leading rank writes, and gets the checksum. Refuses values that are not finite.
Checksum save_parameters(const Parameters& parameters, const StoredArrays& arrays,
                         const fs::path& path);

// Refuses a file that lacks a tensor, has one too many, or has a wrong shape or a value that is
// not finite.
void check_parameter_file(const ParameterList& list, const StoredArrays& arrays,
                          const fs::path& path);
void load_parameters(Parameters& parameters, const StoredArrays& arrays, const fs::path& path);

}  // namespace train

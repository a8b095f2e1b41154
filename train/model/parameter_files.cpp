#include "train/model/parameter_files.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

namespace train {
namespace {

using Entries = std::map<std::string, SafetensorsReader::Entry>;

// Models from before diffusers 0.17 name their attention layers differently.
std::string current_name(std::string name) {
  constexpr std::pair<std::string_view, std::string_view> kRenamed[] = {
      {".query.", ".to_q."},
      {".key.", ".to_k."},
      {".value.", ".to_v."},
      {".proj_attn.", ".to_out.0."}};
  for (const auto& [old_part, new_part] : kRenamed)
    if (const size_t at = name.find(old_part); at != std::string::npos)
      name.replace(at, old_part.size(), new_part);
  return name;
}

Entries matched_entries(const SafetensorsReader& file, const SafetensorsWriter::Contents& wanted) {
  Entries spare;
  for (const auto& [name, entry] : file.entries()) spare[current_name(name)] = entry;
  Entries matched;
  const char* advice = "; do the weights belong to this config?";
  for (const auto& [name, shape] : wanted) {
    if (!spare.contains(name)) fail(file.path(), " lacks the tensor ", name, advice);
    if (spare[name].shape != shape)
      fail(file.path(), ": ", name, " is ", shape_text(spare[name].shape), ", but the model needs ",
           shape_text(shape), advice);
    matched.insert(spare.extract(name));
  }
  if (!spare.empty())
    fail(file.path(), " has the tensor ", spare.begin()->first, ", which the model lacks", advice);
  return matched;
}

}  // namespace

SafetensorsWriter::Contents file_contents(const ParameterList& list, const StoredArrays& arrays) {
  SafetensorsWriter::Contents contents;
  for (const StoredArray& stored : arrays)
    for (const ParameterSpec& spec : list)
      contents.emplace_back(stored.prefix + spec.name, spec.shape_in_files());
  return contents;
}

Checksum save_parameters(const Parameters& parameters, const StoredArrays& arrays,
                         const fs::path& path) {
  std::optional<SafetensorsWriter> file;
  if (parameters.device().leads()) file.emplace(path, file_contents(parameters.list(), arrays));
  for (const StoredArray& stored : arrays) {
    for (ParameterId id = 0; id < parameters.list().size(); ++id) {
      const std::vector<float> values = parameters.gather(id, stored.array);
      if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
        fail<SharedError>(stored.prefix, parameters.list()[id].name,
                          " is not finite, so it was not "
                          "saved and the earlier checkpoints are intact; try a lower lr");
      if (file) file->write_next(values);
    }
  }
  return file ? file->commit() : Checksum{};
}

void check_parameter_file(const ParameterList& list, const StoredArrays& arrays,
                          const fs::path& path) {
  const SafetensorsReader file(path);
  for (const auto& [name, entry] : matched_entries(file, file_contents(list, arrays)))
    if (!file.is_finite(entry))
      fail(path, ": ", name,
           " holds NaN or infinity; the file is damaged, or overflowed when it was saved");
}

void load_parameters(Parameters& parameters, const StoredArrays& arrays, const fs::path& path) {
  const SafetensorsReader file(path);
  const Entries entries = matched_entries(file, file_contents(parameters.list(), arrays));
  Device& device = parameters.device();
  for (const StoredArray& stored : arrays) {
    for (ParameterId id = 0; id < parameters.list().size(); ++id) {
      const auto& entry = entries.at(stored.prefix + parameters.list()[id].name);
      parameters.keep_own_part(id, stored.array,
                               device.upload(file.read(entry), entry.dtype, entry.shape));
      device.sync();  // so that only one tensor is staged at a time
    }
  }
}

}  // namespace train

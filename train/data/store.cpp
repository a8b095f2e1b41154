#include "train/data/store.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "train/base/console.hpp"

namespace train {
namespace {

constexpr const char* kFormat = "halotile cache";
constexpr int64_t kVersion = 1;
constexpr const char* kIndex = "index.jsonl";
constexpr std::string_view kPrefix = "shard-", kSuffix = ".safetensors";
constexpr size_t kStampDigits = 16;
constexpr int kLongestLineMib = 16;

void require_readable(const fs::path& path, int64_t version) {
  if (version > kVersion)
    fail<NewerFormat>(path, " has version ", version, ", but this halotile reads up to ", kVersion,
                      "; upgrade it");
}

std::vector<fs::path> shard_files(const fs::path& folder, const std::string& ending) {
  std::vector<fs::path> files;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder, absent))
    if (const std::string name = entry.path().filename();
        name.starts_with(kPrefix) && name.ends_with(ending) &&
        name.size() == kPrefix.size() + kStampDigits + ending.size())
      files.push_back(entry.path());
  std::ranges::sort(files);
  return files;
}

std::string note_of(const SafetensorsReader& shard, const char* key) {
  const auto found = shard.notes().find(key);
  return found == shard.notes().end() ? "" : found->second;
}

// False at the end of the file.
bool read_line(std::FILE* file, const fs::path& path, std::string& line) {
  line.clear();
  for (int letter = 0; (letter = getc_unlocked(file)) != EOF;) {
    if (letter == '\n') return true;
    line += static_cast<char>(letter);
    if (line.size() > size_t{kLongestLineMib} << 20)
      fail(path, " has a line of over ", kLongestLineMib, " MiB, which is the limit");
  }
  if (std::ferror(file) != 0) fail_on_file("read", path);
  return !line.empty();
}

}  // namespace

// FNV-1a.
std::string stamp_of(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3;
  char digits[kStampDigits + 1];
  std::snprintf(digits, sizeof digits, "%016llx", static_cast<unsigned long long>(hash));
  return digits;
}

StoredShards::StoredShards(const fs::path& folder, const std::string& maker) : folder_(folder) {
  for (const fs::path& path : shard_files(folder, std::string(kSuffix))) {
    try {
      const SafetensorsReader shard(path);
      require_readable(path, std::strtoll(note_of(shard, "version").c_str(), nullptr, 10));
      if (note_of(shard, "maker") != maker) {
        has_other_makers_ = true;
        continue;
      }
      const auto file = std::make_shared<const fs::path>(path);
      for (const auto& [name, entry] : shard.entries()) tensors_.try_emplace(name, file, entry);
    } catch (const NewerFormat&) {
      throw;
    } catch (const Error& error) {
      const std::string_view reason = error.what();
      say("passing over a shard: ", reason.substr(0, reason.rfind("; fetch")));
    }
  }
}

std::string StoredShards::name_of(const std::string& entry, const char* field) {
  return entry + "/" + field;
}

StoredTensor StoredShards::find(const std::string& entry, const char* field) const {
  const auto found = tensors_.find(name_of(entry, field));
  return found == tensors_.end() ? StoredTensor{} : found->second;
}

void StoredShards::keep_only(const std::set<std::string>& entries) const {
  std::set<fs::path> needed;
  for (const auto& [name, tensor] : tensors_)
    if (entries.contains(name.substr(0, name.find('/')))) needed.insert(*tensor.file);
  for (const char* more : {"", ".partial"})
    for (const fs::path& path : shard_files(folder_, concat(kSuffix, more)))
      if (!needed.contains(path)) fs::remove(path);
}

SafetensorsWriter begin_shard(const fs::path& folder, const std::string& maker,
                              const SafetensorsWriter::Contents& contents) {
  std::string names = maker;
  for (const auto& [name, shape] : contents) names += name;
  return {folder / concat(kPrefix, stamp_of(names), kSuffix),
          contents,
          {{"version", concat(kVersion)}, {"maker", maker}}};
}

bool has_index(const fs::path& folder) { return fs::is_regular_file(folder / kIndex); }

void refuse_newer_index(const fs::path& folder) {
  try {
    read_index(folder, [](const Json&) {});
  } catch (const NewerFormat&) {
    throw;
  } catch (const Error&) {  // one that is missing or damaged is made again
  }
}

void read_index(const fs::path& folder, const IndexVisitor& on_header,
                const IndexVisitor& on_sample) {
  const fs::path path = folder / kIndex;
  const File file = open_file(path, "rb");
  int64_t expected = -1, samples = 0, number = 0;
  for (std::string line; read_line(file.get(), path, line);) {
    const std::string where = concat(path.string(), ", line ", ++number, ",");
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    const Json value = parse_json(line, where);
    try {
      if (expected >= 0) {
        on_sample(value);
        ++samples;
        continue;
      }
      if (value.at("format") != kFormat) fail(path, " is not the index of a halotile cache");
      require_readable(path, value.at("version").get<int64_t>());
      expected = std::max<int64_t>(value.at("samples").get<int64_t>(), 0);
      on_header(value);
      if (!on_sample) return;
    } catch (const Json::exception&) {
      fail(where,
           " lacks a field, or has one of the wrong type; run the command that made it again");
    }
  }
  if (samples != expected)
    fail(path, " is damaged: it has ", samples, " samples",
         expected < 0 ? "" : concat(", but should have ", expected),
         "; run the command that made it again");
}

void write_index(const fs::path& folder, const std::string& maker, const Json& notes, int64_t count,
                 const std::function<Json(int64_t)>& sample) {
  AtomicFile file(folder / kIndex);
  const auto add = [&](const Json& value) {
    const std::string line = json_line(value) + "\n";
    file.write(std::as_bytes(std::span(line)));
  };
  add({{"format", kFormat},
       {"version", kVersion},
       {"maker", maker},
       {"samples", count},
       {"notes", notes}});
  for (int64_t index = 0; index < count; ++index) add(sample(index));
  file.commit();
}

}  // namespace train

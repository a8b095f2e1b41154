#include "train/data/latent_cache.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "train/data/draw.hpp"

namespace train {
namespace {

constexpr const char* kAdvice = "; run halotile precompute again, which makes only what is missing";

fs::path finished_folder(const fs::path& cache) {
  fs::path folder = cache / LatentCache::kFolder;
  if (!has_index(folder)) fail("the cache in ", cache, " is not finished", kAdvice);
  return folder;
}

LatentCache::Notes notes_in(const Json& header, const fs::path& cache) {
  const Json& notes = header.at("notes");
  const auto count = [&](const char* key) {
    const auto value = notes.at(key).get<int64_t>();
    if (value < 1 || value > 1 << 16)
      fail("the cache in ", cache, " has ", key, " ", value, kAdvice);
    return value;
  };
  return {notes.at("encoder").get<std::string>(),
          count("channels"),
          count("scale"),
          {count("width"), count("height")},
          notes.at("scaling_factor").get<double>(),
          notes.at("has_flips").get<bool>()};
}

std::optional<std::string> optional_text(const Json& line, const char* key) {
  return line.contains(key) ? std::optional(line[key].get<std::string>()) : std::nullopt;
}

double standard_normal(uint64_t seed, int64_t number, int64_t element) {
  const auto uniform = [&](int64_t which) {
    return fraction(draw(seed, Purpose::posterior, number, 2 * element + which));
  };
  return std::sqrt(-2 * std::log(1 - uniform(0))) * std::cos(2 * std::numbers::pi * uniform(1));
}

}  // namespace

Json LatentCache::Notes::to_json() const {
  return {{"encoder", encoder},    {"channels", channels},  {"scale", scale},
          {"width", size.width},   {"height", size.height}, {"scaling_factor", scaling_factor},
          {"has_flips", has_flips}};
}

bool LatentCache::lies_in(const fs::path& cache) {
  return has_index(cache / kFolder) || fs::exists(cache / kFolder / kOwnFolderMark);
}

LatentCache::Notes LatentCache::read_notes(const fs::path& cache) {
  Notes notes;
  read_index(finished_folder(cache), [&](const Json& header) { notes = notes_in(header, cache); });
  return notes;
}

Json LatentCache::index_line(const Row& row, const std::string& flipped_entry) {
  Json line{{"entry", row.entry}, {"key", row.sample.key}};
  const Description& description = row.sample.description;
  if (description.caption) line["caption"] = *description.caption;
  if (description.label) line["label"] = *description.label;
  if (row.is_held_out) line["held_out"] = true;
  if (!flipped_entry.empty()) line["flipped"] = flipped_entry;
  return line;
}

LatentCache::LatentCache(const fs::path& cache)
    : lock_(finished_folder(cache), FolderLock::Use::reading) {
  const fs::path folder = cache / kFolder;
  std::optional<StoredShards> shards;
  const auto posterior_of = [&](const Json& entry, const Sample& sample) {
    Posterior found{shards->find(entry, kMean), shards->find(entry, kLogVariance)};
    if (!found.mean) fail("the cache in ", cache, " lacks the latents of ", sample.key, kAdvice);
    const Shape& shape = found.mean.entry.shape;
    if (shape.size() != 3 || shape[0] != notes_.channels || element_count(shape) == 0 ||
        (found.log_variance && found.log_variance.entry.shape != shape))
      fail(*found.mean.file, " has latents of ", shape_text(shape), ", but they must be [",
           notes_.channels, ",H,W]; remove it", kAdvice);
    return found;
  };
  const auto on_header = [&](const Json& header) {
    notes_ = notes_in(header, cache);
    maker_ = header.at("maker").get<std::string>();
    shards.emplace(folder, maker_);
  };
  read_index(folder, on_header, [&](const Json& line) {
    Sample sample{line.at("key").get<std::string>(),
                  {cache, 0, 0},
                  {optional_text(line, "caption"), optional_text(line, "label")}};
    const Shape shape =
        plain_.emplace_back(posterior_of(line.at("entry"), sample)).mean.entry.shape;
    if (notes_.has_flips &&
        flipped_.emplace_back(posterior_of(line.at("flipped"), sample)).mean.entry.shape != shape)
      fail("the two latents of ", sample.name(), " differ in shape", kAdvice);
    sample.size = {shape[2], shape[1]};
    sample.row = std::ssize(rows_);
    rows_.push_back({std::move(sample), line.value("held_out", false), line.at("entry")});
  });
}

std::vector<float> LatentCache::sample(int64_t row, bool is_flipped, uint64_t seed,
                                       int64_t number) const {
  const Posterior& posterior = (is_flipped ? flipped_ : plain_)[row];
  const std::vector<float> mean = posterior.mean.read();
  const std::vector<float> log_variance =
      posterior.log_variance ? posterior.log_variance.read() : std::vector<float>();
  const int64_t plane = std::ssize(mean) / notes_.channels;
  std::vector<float> latents(mean.size());
  for (int64_t at = 0; at < std::ssize(mean); ++at) {
    double value = mean[at];
    if (!log_variance.empty())  // within diffusers' bounds
      value += std::exp(std::clamp(log_variance[at], -30.F, 20.F) / 2.0) *
               standard_normal(seed, number, at);
    if (!std::isfinite(value))
      fail(*posterior.mean.file, " holds NaN or infinity for ", rows_[row].sample.key,
           "; remove that file", kAdvice);
    latents[at % plane * notes_.channels + at / plane] =
        static_cast<float>(value * notes_.scaling_factor);
  }
  return latents;
}

}  // namespace train

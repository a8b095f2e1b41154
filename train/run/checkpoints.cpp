#include "train/run/checkpoints.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "train/base/console.hpp"
#include "train/files/json.hpp"
#include "train/model/parameter_files.hpp"

namespace train {
namespace {

constexpr int64_t kFormatVersion = 1;
constexpr const char* kManifest = "manifest.json";
constexpr const char* kWeights = "weights.safetensors";
constexpr const char* kOptimizer = "optimizer.safetensors";
constexpr const char* kAverage = "average.safetensors";
constexpr const char* kPartial = ".partial";

StoredArrays moments() {
  return {{kFirstMoment, "first_moment."}, {kSecondMoment, "second_moment."}};
}

Json to_json(Checksum checksum) { return {{"bytes", checksum.bytes}, {"crc32", checksum.crc32}}; }

// With the keys sorted, so that a tool which rewrites the file does not spoil it.
uint32_t crc_of_contents(const Json& manifest) {
  nlohmann::json contents = manifest;
  contents.erase("crc32");
  const std::string text = contents.dump();
  return crc32_of(text);
}

void verify_file(const fs::path& path, const Json& expected) {
  const Checksum found = checksum_of(path);
  if (found.bytes != expected.at("bytes"))
    fail(path, " has ", found.bytes, " bytes, but should have ", expected.at("bytes"));
  if (found.crc32 != expected.at("crc32")) fail(path, " does not match its checksum");
}

Checkpoint open_verified(const fs::path& folder, int64_t step) {
  const fs::path path = folder / kManifest;
  try {
    const Json manifest = read_json(path);
    if (manifest.at("format_version").get<int64_t>() > kFormatVersion)
      fail<NewerFormat>(path, " has format version ", manifest.at("format_version"),
                        ", but this halotile reads up to ", kFormatVersion, "; upgrade it");
    if (manifest.at("crc32") != crc_of_contents(manifest))
      fail(path, " does not match its checksum");
    if (manifest.at("step") != step) fail(path, " is for step ", manifest.at("step"));
    for (const char* name : {kWeights, kOptimizer})
      verify_file(folder / name, manifest.at("files").at(name));
    const bool has_average = manifest.at("files").contains(kAverage);
    if (has_average) verify_file(folder / kAverage, manifest.at("files").at(kAverage));
    return {folder,
            {step,
             manifest.at("examples_seen").get<int64_t>(),
             manifest.at("updates").get<int64_t>(),
             {manifest.at("loss_scale").get<double>(),
              manifest.at("steps_at_loss_scale").get<int64_t>()}},
            manifest.at("recipe").get<Recipe>(),
            has_average};
  } catch (const Json::exception&) {
    fail(path, " lacks a field, or has one of the wrong type");
  }
}

}  // namespace

std::string step_name(int64_t step) {
  const std::string digits = std::to_string(step);
  return "step-" + std::string(6 - std::min<size_t>(digits.size(), 6), '0') + digits;
}

fs::path Checkpoint::weights() const { return folder / kWeights; }

fs::path Checkpoint::average() const { return folder / kAverage; }

void Checkpoint::load_into(Parameters& parameters) const {
  load_parameters(parameters, just_weights(), weights());
  load_parameters(parameters, moments(), folder / kOptimizer);
  if (const auto array = parameters.average(); array && has_average)
    load_parameters(parameters, {{*array, ""}}, average());
}

std::vector<int64_t> Checkpoints::steps_newest_first() const {
  std::vector<int64_t> steps;
  if (!fs::is_directory(folder_)) return steps;
  for (const auto& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename().string();
    const int64_t step = std::strtoll(name.c_str() + (name.find('-') + 1), nullptr, 10);
    if (step > 0 && name == step_name(step)) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater<>());
  return steps;
}

std::optional<Checkpoint> Checkpoints::find(std::optional<int64_t> wanted) const {
  const std::vector<int64_t> steps = steps_newest_first();
  if (wanted && std::ranges::count(steps, *wanted) == 0)
    fail("resume is ", *wanted, ", but ", folder_, " has ",
         steps.empty() ? "no checkpoint" : "only steps " + join(steps));
  for (const int64_t step : steps) {
    if (wanted && step != *wanted) continue;
    try {
      return open_verified(folder_ / step_name(step), step);
    } catch (const NewerFormat&) {
      throw;
    } catch (const Error& error) {
      if (wanted) fail("cannot resume from step ", step, ": ", error.what());
      say("passing over the damaged checkpoint of step ", step, ": ", error.what());
    }
  }
  if (!steps.empty())
    fail("every checkpoint in ", folder_, " is damaged; restore one, or choose another out");
  return std::nullopt;
}

void Checkpoints::rewind_to(int64_t step) const {
  make_folders(folder_);
  std::vector<fs::path> partial;
  for (const auto& entry : fs::directory_iterator(folder_))
    if (entry.path().extension() == kPartial &&
        entry.path().filename().string().starts_with("step-"))
      partial.push_back(entry.path());
  for (const fs::path& path : partial) fs::remove_all(path);

  for (const int64_t later : steps_newest_first()) {
    if (later <= step) break;
    fs::path aside = folder_ / (step_name(later) + ".set-aside");
    for (int copy = 2; fs::exists(aside); ++copy)
      aside.replace_extension(concat("set-aside-", copy));
    rename_durably(folder_ / step_name(later), aside);
    say("moved the checkpoint of step ", later, " to ", aside);
  }
}

Checkpoint Checkpoints::save(const Parameters& parameters, Progress progress,
                             const Recipe& recipe) const {
  const bool writes = parameters.device().leads();
  const fs::path folder = folder_ / step_name(progress.step);
  const fs::path partial = folder.string() + kPartial;
  try {
    if (writes) make_folders(partial);
    Json manifest{{"format_version", kFormatVersion},
                  {"step", progress.step},
                  {"examples_seen", progress.examples_seen},
                  {"updates", progress.updates},
                  {"loss_scale", progress.loss_scale.value},
                  {"steps_at_loss_scale", progress.loss_scale.steady_steps},
                  {"recipe", recipe}};
    manifest["files"][kWeights] =
        to_json(save_parameters(parameters, just_weights(), partial / kWeights));
    manifest["files"][kOptimizer] =
        to_json(save_parameters(parameters, moments(), partial / kOptimizer));
    if (const auto array = parameters.average())
      manifest["files"][kAverage] =
          to_json(save_parameters(parameters, {{*array, ""}}, partial / kAverage));
    if (writes) {
      manifest["crc32"] = crc_of_contents(manifest);
      write_json(partial / kManifest, manifest);
      rename_durably(partial, folder);
    }
  } catch (...) {
    if (std::error_code ignored; writes) fs::remove_all(partial, ignored);
    throw;
  }
  return {folder, progress, recipe, parameters.average().has_value()};
}

void Checkpoints::keep_latest(int64_t count) const {
  const std::vector<int64_t> steps = steps_newest_first();
  for (auto i = static_cast<size_t>(count); i < steps.size(); ++i) {
    // Renamed first, so that a kill in mid-removal leaves nothing that looks like a checkpoint.
    const fs::path doomed = folder_ / (step_name(steps[i]) + kPartial);
    rename_durably(folder_ / step_name(steps[i]), doomed);
    fs::remove_all(doomed);
  }
}

}  // namespace train

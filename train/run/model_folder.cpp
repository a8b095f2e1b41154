#include "train/run/model_folder.hpp"

#include <nlohmann/json.hpp>

#include "train/files/safetensors.hpp"

namespace train {
namespace {

constexpr const char* kIndex = "model_index.json";
constexpr const char* kConfig = "config.json";
constexpr const char* kSchedulerConfig = "scheduler_config.json";
// What halotile knows about the model that diffusers has no field for.
constexpr const char* kNotes = "halotile.json";
constexpr int64_t kNotesVersion = 1;

void read_notes(ModelFolder& model, const fs::path& path) {
  if (!fs::exists(path)) return;
  Settings notes = Settings::from_json_file(path);
  if (notes.integer("format_version", kNotesVersion, 1, INT32_MAX) > kNotesVersion)
    notes.refuse("format_version",
                 concat("this halotile reads up to ", kNotesVersion, "; upgrade it"));
  if (const int64_t label = notes.integer("no_class_label", -1, 0, model.unet.class_count - 1);
      label >= 0)
    model.no_class_label = label;
  model.cache = notes.path("cache");
  model.text_encoder = notes.text("text_encoder", "");
}

// As model_index.json names the part; null if the cache lacks it.
Json class_of_part(const fs::path& cache, const char* library, const fs::path& config,
                   const char* key) {
  if (cache.empty() || !fs::exists(cache / config)) return {nullptr, nullptr};
  const Settings::Names names = Settings::from_json_file(cache / config).texts(key);
  if (names.empty()) fail(cache / config, " lacks ", key, "; run the command that made it again");
  return Json::array({library, names.front()});
}

Json pipeline_index(const ModelFolder& model) {
  const bool takes_text = model.unet.takes_text();
  Json index{{"_class_name", takes_text ? "StableDiffusionPipeline" : "DDPMPipeline"},
             {"_diffusers_version", kDiffusersVersion},
             {"scheduler", Json::array({"diffusers", model.schedule_json().at("_class_name")})},
             {"unet", Json::array({"diffusers", model.unet.class_name()})}};
  if (!takes_text) return index;
  index["vae"] = class_of_part(model.cache, "diffusers", "vae/config.json", "_class_name");
  index["text_encoder"] =
      class_of_part(model.cache, "transformers", "text_encoder/config.json", "architectures");
  index["tokenizer"] = class_of_part(model.cache, "transformers", "tokenizer/tokenizer_config.json",
                                     "tokenizer_class");
  for (const char* absent : {"safety_checker", "feature_extractor", "image_encoder"})
    index[absent] = {nullptr, nullptr};
  index["requires_safety_checker"] = false;
  return index;
}

}  // namespace

ModelFolder ModelFolder::read(const fs::path& path) {
  if (!fs::exists(path))
    fail("model is ", path,
         ", which does not exist; it must be a diffusers config.json, or a "
         "UNet or pipeline folder");
  if (!fs::is_directory(path)) return {UNetConfig::read(Settings::from_json_file(path))};

  const fs::path unet = fs::is_directory(path / "unet") ? path / "unet" : path;
  if (!fs::exists(unet / kConfig))
    fail("model is ", path, ", which has neither ", kConfig, " nor unet/", kConfig,
         fs::exists(path / "model" / kIndex) ? concat("; did you mean ", path / "model", "?") : "");
  ModelFolder model{.unet = UNetConfig::read(Settings::from_json_file(unet / kConfig)),
                    .weights = find_weights(unet)};
  if (model.weights.empty())
    fail(unet, " lacks ", kWeightsFile, "; save the weights as safetensors, or name ",
         unet / kConfig, " itself to train from scratch");
  for (const fs::path& file : {path / kSchedulerConfig, path / "scheduler" / kSchedulerConfig})
    if (fs::exists(file)) model.schedule = ScheduleConfig::read(Settings::from_json_file(file));
  read_notes(model, path / kNotes);
  return model;
}

fs::path ModelFolder::weights_in(const fs::path& pipeline) {
  return pipeline / "unet" / kWeightsFile;
}

void ModelFolder::write(const fs::path& folder) const {
  make_folders(folder / "unet");
  make_folders(folder / "scheduler");
  copy_file_atomically(weights, weights_in(folder));
  write_json(folder / "unet" / kConfig, unet.to_json());
  write_json(folder / "scheduler" / kSchedulerConfig, schedule_json());
  write_json(folder / kNotes,
             {{"format_version", kNotesVersion},
              {"no_class_label", no_class_label ? Json(*no_class_label) : Json()},
              {"cache", cache.empty() ? Json() : Json(cache.string())},
              {"text_encoder", text_encoder.empty() ? Json() : Json(text_encoder)}});
  write_json(folder / kIndex, pipeline_index(*this));
}

std::vector<fs::path> ModelFolder::companion_files() const {
  if (cache.empty()) return {};
  pipeline_index(*this);  // what is wrong with them shows now, and not at the first save
  std::vector<fs::path> files;
  for (const fs::path part : {"vae", "text_encoder", "tokenizer"}) {
    if (part != "vae" && !unet.takes_text()) continue;
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(cache / part, absent)) {
      if (entry.is_directory() || entry.path().filename().string().starts_with('.')) continue;
      open_file(entry, "rb");
      files.push_back(part / entry.path().filename());
    }
  }
  return files;
}

void ModelFolder::copy_companions(const fs::path& folder) const {
  for (const fs::path& file : companion_files()) copy_if_changed(cache / file, folder / file);
}

Json ModelFolder::schedule_json() const {
  return schedule.value().to_json(unet.takes_text() ? "DDIMScheduler" : "DDPMScheduler");
}

}  // namespace train

#include "train/run/model_folder.hpp"

#include <nlohmann/json.hpp>

#include "train/base/error.hpp"

namespace train {
namespace {

constexpr const char* kIndex = "model_index.json";
constexpr const char* kConfig = "config.json";
constexpr const char* kWeights = "diffusion_pytorch_model.safetensors";
constexpr const char* kSchedulerConfig = "scheduler_config.json";
// What halotile knows about the model that diffusers has no field for.
constexpr const char* kNotes = "halotile.json";
constexpr int64_t kNotesVersion = 1;

std::optional<int64_t> read_no_class_label(const fs::path& path, int64_t class_count) {
  if (!fs::exists(path)) return std::nullopt;
  Settings notes = Settings::from_json_file(path);
  if (notes.integer("format_version", kNotesVersion, 1, INT32_MAX) > kNotesVersion)
    notes.refuse("format_version",
                 concat("this halotile reads up to ", kNotesVersion, "; upgrade it"));
  const int64_t label = notes.integer("no_class_label", -1, 0, class_count - 1);
  return label < 0 ? std::nullopt : std::optional(label);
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
                    .weights = unet / kWeights};
  if (!fs::exists(model.weights))
    fail(unet, " lacks ", kWeights, "; save the weights as safetensors, or name ", unet / kConfig,
         " itself to train from scratch");
  for (const fs::path& file : {path / kSchedulerConfig, path / "scheduler" / kSchedulerConfig})
    if (fs::exists(file)) model.schedule = ScheduleConfig::read(Settings::from_json_file(file));
  model.no_class_label = read_no_class_label(path / kNotes, model.unet.class_count);
  return model;
}

fs::path ModelFolder::weights_in(const fs::path& pipeline) { return pipeline / "unet" / kWeights; }

void ModelFolder::write(const fs::path& folder) const {
  make_folders(folder / "unet");
  make_folders(folder / "scheduler");
  copy_file_atomically(weights, weights_in(folder));
  write_json(folder / "unet" / kConfig, unet.to_json());
  write_json(folder / "scheduler" / kSchedulerConfig, schedule.value().to_json());
  write_json(folder / kNotes,
             {{"format_version", kNotesVersion},
              {"no_class_label", no_class_label ? Json(*no_class_label) : Json()}});
  write_json(folder / kIndex, {{"_class_name", "DDPMPipeline"},
                               {"_diffusers_version", "0.35.0"},
                               {"scheduler", Json::array({"diffusers", "DDPMScheduler"})},
                               {"unet", Json::array({"diffusers", "UNet2DModel"})}});
}

}  // namespace train

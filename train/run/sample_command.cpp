#include "train/base/console.hpp"
#include "train/files/picture_grid.hpp"
#include "train/model/parameter_files.hpp"
#include "train/run/commands.hpp"
#include "train/run/launcher.hpp"
#include "train/run/model_fit.hpp"
#include "train/run/painter.hpp"
#include "train/vae/mapped_array.hpp"

namespace train {
namespace {

ModelFolder read_pipeline(const fs::path& path) {
  ModelFolder model = ModelFolder::read(path);
  if (model.weights.empty() || !model.schedule)
    fail("model is ", path, ", but sampling needs a pipeline folder, with unet/ and scheduler/");
  if (model.unet.height == 0) fail("the config in ", path, " has no sample_size; add it");
  return model;
}

std::optional<TextCache> open_texts(const SampleOptions& options, ModelFolder model) {
  if (!model.unet.takes_text()) {
    if (!options.prompts.empty() || options.captions > 0 || !options.cache.empty())
      fail("--prompt, --captions or --cache is given, but the model takes no text; leave it out");
    return std::nullopt;
  }
  if (options.cache.empty() && !fs::exists(model.cache))
    fail("the model takes text",
         model.cache.empty() ? "" : concat(", and its cache is no longer in ", model.cache),
         "; give --cache, which python -m halotile.embed MODEL CACHE --prompt TEXT can make");
  const fs::path cache = options.cache.empty() ? model.cache : fs::path(options.cache);
  TextCache texts(cache, model.unet.text_width);
  check_text_encoder(model, cache, texts);
  return texts;
}

SampleRequest make_columns(const SampleOptions& options, const ModelFolder& model,
                           const std::optional<TextCache>& texts) {
  const int64_t classes = model.unet.class_count;
  for (const int64_t label : options.labels) {
    if (classes == 0) fail("--labels is given, but the model has no classes; leave it out");
    if (label < 0 || label >= classes)
      fail("--labels has ", label, ", but the model's labels go from 0 to ", classes - 1);
  }
  if (texts && options.captions > 0) {
    std::vector<std::string> captions = texts->captions(options.captions);
    if (std::ssize(captions) < options.captions)
      fail("--captions is ", options.captions, ", but the cache has ", captions.size(),
           "; for more pictures, raise --rows");
    return prompt_grid(*texts, std::move(captions));
  }
  if (texts) return prompt_grid(*texts, options.prompts);
  SampleRequest request = default_grid(model.unet, model.no_class_label);
  if (!options.labels.empty()) {
    request.labels = options.labels;
    request.columns = std::ssize(options.labels);
  }
  return request;
}

SampleRequest make_request(const SampleOptions& options, const ModelFolder& model,
                           const std::optional<TextCache>& texts) {
  SampleRequest request = make_columns(options, model, texts);
  request.rows = options.rows > 0 ? options.rows : options.captions > 0 ? 1 : model.usual_rows();
  request.solver = solver_named(options.sampler);
  request.steps = options.steps;
  request.seed = options.seed;
  request.guidance = options.guidance.value_or(model.usual_guidance());
  if (!(request.guidance >= 0 && request.guidance <= 100))
    fail("--guidance is ", request.guidance, ", but must be from 0 to 100");
  if (request.guidance != 1 && model.usual_guidance() == 1)
    fail("--guidance is ", request.guidance,
         ", but the model was not trained with label_dropout; use 1");
  if (const int64_t most = model.schedule.value().most_steps(request.solver); request.steps > most)
    fail("--steps is ", request.steps, ", but the model's schedule has only ", most);
  return request;
}

class Output {
 public:
  // Finds out now if it cannot be written.
  Output(const std::string& path, const SampleRequest& request, int64_t channels)
      : path_(path),
        request_(request),
        kind_(path.ends_with('/')             ? Kind::pictures
              : extension_of(path_) == ".png" ? Kind::grid
                                              : Kind::tensors) {
    constexpr int64_t kMostInAFile = 4096;
    if (kind_ == Kind::tensors && extension_of(path_) != ".safetensors")
      fail("--out is ", path_, ", but must end in .png or .safetensors, or in / for a folder");
    if (kind_ != Kind::tensors && !fits_png(channels))
      fail("the model makes ", channels,
           " channels, but a PNG needs 1 or 3; end --out in .safetensors");
    if (kind_ != Kind::pictures && request.all().count > kMostInAFile)
      fail("that makes ", request.all().count, " pictures, but a file holds up to ", kMostInAFile,
           "; end --out in / for a folder");
    if (kind_ != Kind::pictures && fs::is_directory(path_))
      fail("--out is ", path_, ", which is a folder; name a file");
    if (kind_ == Kind::pictures && fs::exists(picture_path(request.all().count)))
      fail(path_, " holds more pictures from before; empty it, or choose another");
    if (path_.has_parent_path()) make_folders(path_.parent_path());
    open_nameless_file(path_.has_parent_path() ? path_.parent_path() : ".");
  }

  // How many pictures to make before each write.
  int64_t portion(int ranks) const {
    return kind_ == Kind::pictures ? 4 * request_.microbatch * ranks : request_.all().count;
  }

  void write(const Painter::Result& result, int64_t first, bool has_latents) const {
    const auto& [shape, values] = result.pictures;
    if (kind_ == Kind::grid) return write_picture_grid(path_, values, shape, request_.columns);
    if (kind_ == Kind::tensors) return write_tensors(result, has_latents);
    for (int64_t index = 0; index < shape[0]; ++index)
      write_png(picture_path(first + index), result.pictures.sample(index).data(),
                {shape[1], shape[2], shape[3]}, shape[2] * shape[3]);
  }

 private:
  enum class Kind { grid, tensors, pictures };

  fs::path picture_path(int64_t place) const {
    char name[32];
    std::snprintf(name, sizeof name, "%06lld.png", static_cast<long long>(place));
    return path_ / name;
  }

  void write_tensors(const Painter::Result& result, bool has_latents) const {
    std::vector<float> labels;
    for (int64_t row = 0; row < request_.rows; ++row)
      labels.insert(labels.end(), request_.labels.begin(), request_.labels.end());
    SafetensorsWriter::Contents contents{{"pixels", result.pictures.shape},
                                         {"noise", result.samples.shape},
                                         {"labels", {std::ssize(labels)}}};
    if (has_latents) contents.emplace_back("latents", result.samples.shape);
    SafetensorsWriter file(path_, contents);
    file.write_next(result.pictures.values);
    file.write_next(result.samples.noise);
    file.write_next(labels);
    if (has_latents) file.write_next(result.samples.values);
    file.commit();
  }

  fs::path path_;
  const SampleRequest& request_;
  Kind kind_;
};

}  // namespace

int sample_command(const SampleOptions& options) {
  // A run's folder stands for the model in it.
  const fs::path given = options.model;
  const fs::path folder = fs::exists(given / "model" / "unet") ? given / "model" : given;
  const ModelFolder model = read_pipeline(folder);
  const std::optional<TextCache> texts = open_texts(options, model);
  const SampleRequest request = make_request(options, model, texts);
  const UNet unet(model.unet);
  const Schedule schedule(model.schedule.value());
  check_parameter_file(unet.parameter_list(), just_weights(), model.weights);
  const auto vae = fs::exists(folder / "vae") ? read_decoder(folder, model.unet) : nullptr;
  const Output output(options.out, request,
                      vae ? vae->info().output_channels : model.unet.channels);

  const auto [hardware, description] =
      choose_hardware(options.device, options.ranks, options.threads);
  if (hardware.launcher.rank == 0) say("sampling with ", description);
  return run_on_ranks(hardware, [&](Device& device) {
    stop_at_once_from_now();
    Parameters parameters(device, unet.parameter_list(), Parameters::Use::sampling);
    load_parameters(parameters, just_weights(), model.weights);
    device.trim();
    Painter painter(unet, parameters, schedule, vae.get());
    const int64_t total = request.all().count, portion = output.portion(device.ranks());
    for (int64_t first = 0; first < total; first += portion) {
      const auto result = painter.paint(request, {first, std::min(portion, total - first)}, [] {});
      if (device.leads()) output.write(result, first, vae != nullptr);
    }
    if (device.leads()) say("samples: ", options.out);
    return 0;
  });
}

}  // namespace train

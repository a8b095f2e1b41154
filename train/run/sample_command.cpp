#include "train/base/console.hpp"
#include "train/diffusion/sampler.hpp"
#include "train/files/picture_grid.hpp"
#include "train/model/parameter_files.hpp"
#include "train/run/commands.hpp"
#include "train/run/launcher.hpp"
#include "train/run/model_folder.hpp"

namespace train {
namespace {

ModelFolder read_pipeline(const fs::path& path) {
  // A run's folder stands for the model in it.
  ModelFolder model =
      ModelFolder::read(fs::exists(path / "model" / "unet") ? path / "model" : path);
  if (model.weights.empty() || !model.schedule)
    fail("model is ", path, ", but sampling needs a pipeline folder, with unet/ and scheduler/");
  if (model.unet.height == 0) fail("the config in ", path, " has no sample_size; add it");
  return model;
}

SampleRequest make_request(const SampleOptions& options, const ModelFolder& model) {
  SampleRequest request = default_grid(model.unet, model.no_class_label);
  const int64_t classes = model.unet.class_count;
  for (const int64_t label : options.labels) {
    if (classes == 0) fail("--labels is given, but the model has no classes; leave it out");
    if (label < 0 || label >= classes)
      fail("--labels has ", label, ", but the model's labels go from 0 to ", classes - 1);
  }
  if (!options.labels.empty()) {
    request.labels = options.labels;
    request.columns = std::ssize(options.labels);
  }
  request.rows = options.rows;
  request.steps = options.steps;
  request.seed = options.seed;
  request.guidance = options.guidance.value_or(model.no_class_label ? 2 : 1);
  if (!(request.guidance >= 0 && request.guidance <= 100))
    fail("--guidance is ", request.guidance, ", but must be from 0 to 100");
  if (request.guidance != 1 && !model.no_class_label)
    fail("--guidance is ", request.guidance,
         ", but the model was not trained with label_dropout; use 1");
  if (const int64_t most = model.schedule.value().timesteps; request.steps > most)
    fail("--steps is ", request.steps, ", but the model's schedule has only ", most);
  return request;
}

void write_tensors(const fs::path& path, const Samples& samples) {
  SafetensorsWriter file(path, {{"pixels", samples.shape},
                                {"noise", samples.shape},
                                {"labels", {std::ssize(samples.labels)}}});
  file.write_next(samples.pixels);
  file.write_next(samples.noise);
  file.write_next({samples.labels.begin(), samples.labels.end()});
  file.commit();
}

// Says whether the output is a PNG, and finds out now if it cannot be written.
bool check_output(const fs::path& out, int64_t channels) {
  const bool is_png = out.extension() == ".png" || out.extension() == ".PNG";
  if (!is_png && out.extension() != ".safetensors")
    fail("--out is ", out, ", but must end in .png or .safetensors");
  if (is_png && !fits_png(channels))
    fail("the model makes ", channels,
         " channels, but a PNG needs 1 or 3; end --out in .safetensors");
  if (fs::is_directory(out)) fail("--out is ", out, ", which is a folder; name a file");
  if (out.has_parent_path()) make_folders(out.parent_path());
  const AtomicFile never_committed(out);
  return is_png;
}

}  // namespace

int sample_command(const SampleOptions& options) {
  const ModelFolder model = read_pipeline(options.model);
  const SampleRequest request = make_request(options, model);
  const UNet unet(model.unet);
  const Schedule schedule(model.schedule.value());
  check_parameter_file(unet.parameter_list(), just_weights(), model.weights);
  const bool is_png = check_output(options.out, model.unet.channels);

  const auto [hardware, description] =
      choose_hardware(options.device, {.ranks = options.ranks, .threads = options.threads});
  say("sampling with ", description);
  return run_on_ranks(hardware, [&](Device& device) {
    stop_at_once_from_now();
    Parameters parameters(device, unet.parameter_list(), Parameters::Use::sampling);
    load_parameters(parameters, just_weights(), model.weights);
    device.trim();
    const Samples samples = draw_samples(unet, parameters, schedule, request);
    if (!device.leads()) return 0;
    if (is_png)
      write_picture_grid(options.out, samples.pixels, samples.shape, request.columns);
    else
      write_tensors(options.out, samples);
    say("samples: ", options.out);
    return 0;
  });
}

}  // namespace train

#include "train/run/trace.hpp"

#include "train/model/parameter_files.hpp"

namespace train {

void write_trace(const fs::path& path, const Parameters& parameters, const Schedule& schedule,
                 const Examples& batch, const Tensor& predictions, double loss_scale) {
  Device& device = parameters.device();
  const Shape shape = predictions.channels_first().shape();
  auto contents = file_contents(parameters.list(), {{HT_SHARD_GRADIENT, "gradient."}});
  contents.insert(contents.end(), {{"pixels", shape},
                                   {"noise", shape},
                                   {"prediction", shape},
                                   {"timesteps", {shape[0]}},
                                   {"labels", {std::ssize(batch.labels)}}});
  if (!batch.text.empty()) contents.emplace_back("text", batch.text_shape);
  std::optional<SafetensorsWriter> file;
  if (device.leads()) file.emplace(path, contents);

  for (ParameterId id = 0; id < parameters.list().size(); ++id) {
    std::vector<float> gradient = parameters.gather(id, HT_SHARD_GRADIENT);
    for (float& value : gradient)
      value /= static_cast<float>(static_cast<double>(shape[0]) * loss_scale);
    if (file) file->write_next(gradient);
  }
  device.sum_over_ranks(predictions);
  if (!file) return;
  const Tensor noise = NoisedExamples(device, schedule, batch).noise();
  for (const Tensor& pictures : {device.upload(batch.pixels, batch.shape), noise, predictions})
    file->write_next(device.download(pictures.channels_first()));
  file->write_next({batch.timesteps.begin(), batch.timesteps.end()});
  file->write_next({batch.labels.begin(), batch.labels.end()});
  file->write_next(batch.text);
  file->commit();
}

}  // namespace train

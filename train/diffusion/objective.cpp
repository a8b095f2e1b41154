#include "train/diffusion/objective.hpp"

#include <numeric>

#include "train/device/rounds.hpp"

namespace train {

NoisedExamples::NoisedExamples(Device& device, const Schedule& schedule, const Examples& examples)
    : device_(device) {
  const int64_t count = examples.shape[0];
  if (count == 0) return;
  const auto per_example = [&](const Shape& shape, const auto& of_timestep) {
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; ++i)
      values[i] = static_cast<float>(of_timestep(examples.timesteps[i]));
    return device.upload(values, shape);
  };
  const Shape column{count, 1, 1, 1};
  const Tensor signal = per_example(column, [&](int64_t t) { return schedule.at(t).signal; });
  const Tensor spread = per_example(column, [&](int64_t t) { return schedule.at(t).noise; });
  const Tensor pictures = device.upload(examples.pixels, examples.shape);
  noise_ = device.random(examples.shape, examples.numbers, {.seed = examples.seed}, Purpose::noise);

  inputs_ = {device.mix(signal, pictures, spread, noise_),
             per_example({count}, [](int64_t t) { return t; }),
             examples.labels.empty() ? Tensor() : device.upload(examples.labels)};
  target_ = noise_;
  if (schedule.config().predicts_velocity) {
    const Tensor opposite = per_example(column, [&](int64_t t) { return -schedule.at(t).noise; });
    target_ = device.mix(signal, noise_, opposite, pictures);
  }
}

Tensor NoisedExamples::score(const Tensor& prediction, const Tensor& losses) const {
  const Shape rows{prediction.size(0), -1};
  Tensor gradient = device_.empty(prediction.shape());
  check(ht_mse_loss(prediction.reshape(rows).get(), target_.reshape(rows).get(), losses.get(),
                    gradient.reshape(rows).get(), device_.stream()));
  return gradient;
}

double mean_loss(std::span<const float> losses) {
  return std::accumulate(losses.begin(), losses.end(), 0.0) / static_cast<double>(losses.size());
}

double held_out_loss(const UNet& unet, const Parameters& parameters, const Schedule& schedule,
                     const Dataset& dataset, int64_t count, int64_t microbatch) {
  Device& device = parameters.device();
  const Tensor losses = device.filled({count}, 0);
  for (const Round& round : deal_rounds(count, microbatch, device)) {
    const NoisedExamples examples(
        device, schedule,
        held_out_examples(dataset, round.samples, count, schedule.config().timesteps));
    if (const Tensor prediction = unet.predict(parameters, examples.inputs()))
      examples.score(prediction, losses.slice(0, round.samples));
    device.sync();  // bounds the staged uploads
  }
  device.sum_over_ranks(losses);
  return mean_loss(device.download(losses));
}

}  // namespace train

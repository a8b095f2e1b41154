#include "train/diffusion/objective.hpp"

#include <numeric>

namespace train {
namespace {

enum Upload { kPictures, kNumbers, kLabels, kLevels, kText };
enum LevelRow { kTimestep, kSignal, kSpread, kMinusSpread, kLevelRows };

}  // namespace

Tensors upload_examples(Device& device, const Schedule& schedule, const Examples& examples) {
  const int64_t count = examples.shape[0];
  if (count == 0) return {};
  std::vector<float> levels(kLevelRows * count);
  for (int64_t i = 0; i < count; ++i) {
    const auto [signal, spread] = schedule.at(examples.timesteps[i]);
    levels[kTimestep * count + i] = static_cast<float>(examples.timesteps[i]);
    levels[kSignal * count + i] = static_cast<float>(signal);
    levels[kSpread * count + i] = static_cast<float>(spread);
    levels[kMinusSpread * count + i] = static_cast<float>(-spread);
  }
  return {device.upload(examples.pixels, examples.shape), device.upload(examples.numbers),
          examples.labels.empty() ? Tensor() : device.upload(examples.labels),
          device.upload(levels, {kLevelRows, count}),
          examples.text.empty() ? Tensor() : device.upload(examples.text, examples.text_shape)};
}

NoisedExamples::NoisedExamples(Device& device, const Schedule& schedule, const Tensors& uploaded,
                               uint64_t seed)
    : device_(device) {
  if (uploaded.empty()) return;
  const Tensor& pictures = uploaded[kPictures];
  const auto level = [&](LevelRow row) {
    return uploaded[kLevels].slice(0, {row, 1}).reshape({-1, 1, 1, 1});
  };
  noise_ = device.random(pictures.shape(), uploaded[kNumbers], {.seed = seed}, Purpose::noise);
  inputs_ = {device.mix(level(kSignal), pictures, level(kSpread), noise_),
             level(kTimestep).reshape({-1}), uploaded[kLabels], uploaded[kText]};
  target_ = schedule.config().predicts_velocity
                ? device.mix(level(kSignal), noise_, level(kMinusSpread), pictures)
                : noise_;
}

Tensor NoisedExamples::score(const Tensor& prediction, const Tensor& losses,
                             const Tensor& scale) const {
  const Shape rows{prediction.size(0), -1};
  // It is scaled before it is rounded.
  Tensor gradient =
      device_.empty(prediction.shape(), scale ? ht_dtype{HT_FLOAT32} : prediction.dtype());
  check(ht_mse_loss(prediction.reshape(rows).get(), target_.reshape(rows).get(), losses.get(),
                    gradient.reshape(rows).get(), device_.stream()));
  if (!scale) return gradient;
  return device_.mix(scale, gradient, device_.filled({1}, 0), gradient, prediction.dtype());
}

double mean_loss(std::span<const float> losses) {
  return std::accumulate(losses.begin(), losses.end(), 0.0) / static_cast<double>(losses.size());
}

double held_out_loss(const UNet& unet, const Parameters& parameters, const Schedule& schedule,
                     const HeldOutExamples& held_out, int64_t microbatch, const Pause& pause) {
  Device& device = parameters.device();
  const Tensor losses = device.filled({held_out.count()}, 0);
  for (const Span group : held_out.groups()) {
    for (const Round& round : deal_rounds(group.count, microbatch, device)) {
      const Span places{group.first + round.samples.first, round.samples.count};
      const NoisedExamples examples(device, schedule, held_out.take(places));
      if (const Tensor prediction = unet.predict(parameters, examples.inputs()))
        examples.score(prediction, losses.slice(0, places));
      device.sync();  // bounds the staged uploads
      pause();
    }
    device.trim();
  }
  device.sum_over_ranks(losses);
  return mean_loss(device.download(losses));
}

}  // namespace train

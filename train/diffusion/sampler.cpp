#include "train/diffusion/sampler.hpp"

#include <cmath>
#include <numeric>

#include "train/base/console.hpp"
#include "train/device/rounds.hpp"

namespace train {
namespace {

std::vector<int64_t> counting(int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

class Sampler {
 public:
  Sampler(const UNet& unet, const Parameters& parameters, const Schedule& schedule,
          const SampleRequest& request)
      : unet_(unet),
        parameters_(parameters),
        device_(parameters.device()),
        schedule_(schedule),
        request_(request) {}

  // On a rank with no pictures, only serves the shards.
  Tensor step(const Tensor& pictures, const Tensor& labels, int64_t timestep) {
    const Tensor output = guided_output(pictures, labels, timestep);
    if (!output) return pictures;
    const ScheduleConfig& config = schedule_.config();
    const auto [signal, spread] = schedule_.at(timestep);
    const Tensor clean = config.predicts_velocity
                             ? mix(signal, pictures, -spread, output)
                             : mix(1 / signal, pictures, -spread / signal, output);
    const Tensor noise = config.predicts_velocity ? mix(spread, pictures, signal, output) : output;
    if (const auto range = static_cast<float>(config.clip_range); range > 0)
      check(ht_clamp(clean.get(), -range, range, clean.get(), device_.stream()));
    const NoiseLevel next = schedule_.at(timestep - config.timesteps / request_.steps);
    return mix(next.signal, clean, next.noise, noise);
  }

 private:
  Tensor mix(double alpha, const Tensor& a, double beta, const Tensor& b) {
    return device_.mix(device_.scalar(alpha), a, device_.scalar(beta), b);
  }

  Tensor guided_output(const Tensor& pictures, const Tensor& labels, int64_t timestep) {
    const int64_t count = pictures.size(0);
    std::optional<UNetInputs> inputs;
    if (count > 0)
      inputs = {pictures, device_.filled({count}, static_cast<float>(timestep)), labels};
    Tensor conditional = unet_.predict(parameters_, inputs);
    if (request_.guidance == 1) return conditional;
    if (inputs)
      inputs->labels = device_.upload(std::vector<int64_t>(count, request_.no_class_label));
    const Tensor plain = unet_.predict(parameters_, inputs);
    return inputs ? mix(request_.guidance, conditional, 1 - request_.guidance, plain) : Tensor();
  }

  const UNet& unet_;
  const Parameters& parameters_;
  Device& device_;
  const Schedule& schedule_;
  const SampleRequest& request_;
};

}  // namespace

SampleRequest default_grid(const UNetConfig& config, std::optional<int64_t> no_class_label) {
  constexpr int64_t kMostColumns = 16;
  if (config.class_count == 0) return {.columns = 8};
  const int64_t columns = std::min(config.class_count - (no_class_label ? 1 : 0), kMostColumns);
  return {.columns = columns,
          .labels = counting(columns),
          .no_class_label = no_class_label.value_or(0)};
}

Samples draw_samples(const UNet& unet, const Parameters& parameters, const Schedule& schedule,
                     const SampleRequest& request) {
  Device& device = parameters.device();
  const UNetConfig& config = unet.config();
  const int64_t count = request.rows * request.columns;
  Samples samples;
  for (int64_t row = 0; row < request.rows; ++row)
    samples.labels.insert(samples.labels.end(), request.labels.begin(), request.labels.end());

  const Shape shape{count, config.height, config.width, config.channels};
  const Tensor noise = device.random(shape, device.upload(counting(count)), {.seed = request.seed},
                                     Purpose::sampling);
  const Tensor labels = samples.labels.empty() ? Tensor() : device.upload(samples.labels);
  const Tensor results = device.filled(shape, 0);
  // As many rounds as the microbatch allows, but with every rank equally busy in each.
  const auto divide_up = [](int64_t a, int64_t b) { return (a + b - 1) / b; };
  const int64_t turns = divide_up(count, request.microbatch * device.ranks()) * device.ranks();
  const std::vector<Round> rounds = deal_rounds(count, divide_up(count, turns), device);

  Sampler sampler(unet, parameters, schedule, request);
  ProgressBar progress("sample", 0, std::ssize(rounds) * request.steps, device.leads());
  int64_t done = 0;
  for (const Round& round : rounds) {
    Tensor pictures = noise.slice(0, round.samples);
    for (const int64_t timestep : schedule.sampling_timesteps(request.steps)) {
      pictures = sampler.step(pictures, labels.slice(0, round.samples), timestep);
      device.sync();
      progress.update(++done);
    }
    device.copy(pictures, results.slice(0, round.samples));
  }
  device.sum_over_ranks(results);

  samples.shape = results.channels_first().shape();
  samples.noise = device.download(noise.channels_first());
  samples.pixels = device.download(results.channels_first());
  if (!std::ranges::all_of(samples.pixels, [](float value) { return std::isfinite(value); }))
    fail<SharedError>(
        "the samples are not finite, so none were written; the model has diverged, "
        "or its weights are damaged");
  return samples;
}

}  // namespace train

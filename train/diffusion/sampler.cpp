#include "train/diffusion/sampler.hpp"

#include <cmath>
#include <numeric>

#include "train/base/console.hpp"

namespace train {
namespace {

constexpr int64_t kMostColumns = 16;

std::vector<int64_t> counting(Span span) {
  std::vector<int64_t> numbers(span.count);
  std::iota(numbers.begin(), numbers.end(), span.first);
  return numbers;
}

double log_signal_to_noise(NoiseLevel level) { return std::log(level.signal / level.noise); }

// Takes some places of the grid from noise to pictures. With none, it only serves the shards.
class Trajectory {
 public:
  Trajectory(const UNet& unet, const Parameters& parameters, const Schedule& schedule,
             const SampleRequest& request, Span places, Tensor noise)
      : unet_(unet),
        parameters_(parameters),
        device_(parameters.device()),
        schedule_(schedule),
        request_(request),
        pictures_(std::move(noise)) {
    if (places.count == 0) return;
    wanted_ = conditions(places, false);
    if (request.guidance != 1) plain_ = conditions(places, true);
  }

  const Tensor& pictures() const { return pictures_; }

  void advance(const Schedule::SamplingStep& step) {
    const Tensor output = guided_output(step.timestep);
    if (!output) return;
    const NoiseLevel now = schedule_.at(step.timestep);
    const Tensor clean = schedule_.config().predicts_velocity
                             ? mix(now.signal, pictures_, -now.noise, output)
                             : mix(1 / now.signal, pictures_, -now.noise / now.signal, output);
    pictures_ = request_.solver == Solver::ddim ? ddim_step(now, step.next, clean, output)
                                                : dpm_step(now, step.next, clean);
  }

 private:
  UNetInputs conditions(Span places, bool are_dropped) {
    std::vector<int64_t> labels;
    std::vector<float> text;
    for (const int64_t place : counting(places)) {
      const int64_t column = place % request_.columns;
      if (!request_.labels.empty())
        labels.push_back(are_dropped ? request_.no_class_label : request_.labels[column]);
      if (request_.texts != nullptr)
        std::ranges::copy(request_.texts->embedding(are_dropped ? "" : request_.prompts[column]),
                          std::back_inserter(text));
    }
    UNetInputs inputs;
    if (!labels.empty()) inputs.labels = device_.upload(labels);
    if (!text.empty())
      inputs.text =
          device_.upload(text, {places.count, request_.texts->length(), request_.texts->width()});
    return inputs;
  }

  Tensor mix(double alpha, const Tensor& a, double beta, const Tensor& b) {
    return device_.mix(device_.scalar(alpha), a, device_.scalar(beta), b);
  }

  Tensor predict(std::optional<UNetInputs> inputs, int64_t timestep) {
    if (inputs) {
      inputs->pictures = pictures_;
      inputs->timesteps = device_.filled({pictures_.size(0)}, static_cast<float>(timestep));
    }
    return unet_.predict(parameters_, inputs);
  }

  Tensor guided_output(int64_t timestep) {
    Tensor conditional = predict(wanted_, timestep);
    if (request_.guidance == 1) return conditional;
    const Tensor plain = predict(plain_, timestep);
    return plain ? mix(request_.guidance, conditional, 1 - request_.guidance, plain) : Tensor();
  }

  Tensor ddim_step(NoiseLevel now, NoiseLevel next, const Tensor& clean, const Tensor& output) {
    const ScheduleConfig& config = schedule_.config();
    const Tensor noise =
        config.predicts_velocity ? mix(now.noise, pictures_, now.signal, output) : output;
    if (const auto range = static_cast<float>(config.clip_range); range > 0)
      device_.call(ht_clamp, clean.get(), -range, range, clean.get());
    return mix(next.signal, clean, next.noise, noise);
  }

  // The predicted picture is carried on in a line through the last two, to the middle of the step
  // in log signal-to-noise ratio. The first step has no line, and the last no middle.
  Tensor dpm_step(NoiseLevel now, NoiseLevel next, const Tensor& clean) {
    if (next.noise == 0) return clean;
    const double stride = log_signal_to_noise(next) - log_signal_to_noise(now);
    const double reach = last_clean_ ? stride / last_stride_ / 2 : 0;
    const Tensor estimate = last_clean_ ? mix(1 + reach, clean, -reach, last_clean_) : clean;
    last_clean_ = clean;
    last_stride_ = stride;
    return mix(next.noise / now.noise, pictures_, -next.signal * std::expm1(-stride), estimate);
  }

  const UNet& unet_;
  const Parameters& parameters_;
  Device& device_;
  const Schedule& schedule_;
  const SampleRequest& request_;
  std::optional<UNetInputs> wanted_, plain_;  // only their conditions
  Tensor pictures_, last_clean_;
  double last_stride_ = 0;
};

}  // namespace

SampleRequest default_grid(const UNetConfig& config, std::optional<int64_t> no_class_label) {
  if (config.class_count == 0) return {.columns = 8};
  const int64_t columns = std::min(config.class_count - (no_class_label ? 1 : 0), kMostColumns);
  return {.columns = columns,
          .labels = counting({0, columns}),
          .no_class_label = no_class_label.value_or(0)};
}

SampleRequest prompt_grid(const TextCache& texts, std::vector<std::string> prompts) {
  if (prompts.empty()) {
    prompts = texts.prompts().empty() ? texts.captions(4) : texts.prompts();
    prompts.resize(std::clamp<size_t>(prompts.size(), 1, kMostColumns));
  }
  texts.require_prompts(prompts);
  return {.columns = std::ssize(prompts), .prompts = std::move(prompts), .texts = &texts};
}

Samples draw_samples(const UNet& unet, const Parameters& parameters, const Schedule& schedule,
                     const SampleRequest& request, Span places, const Pause& pause) {
  Device& device = parameters.device();
  const UNetConfig& config = unet.config();
  const int64_t count = places.count;
  const Shape shape{count, config.height, config.width, config.channels};
  const Tensor noise = device.random(shape, device.upload(counting(places)), {.seed = request.seed},
                                     Purpose::sampling);
  const Tensor results = device.filled(shape, 0);
  // As many rounds as the microbatch allows, but with every rank equally busy in each.
  const int64_t turns = divide_up(count, request.microbatch * device.ranks()) * device.ranks();
  const std::vector<Round> rounds = deal_rounds(count, divide_up(count, turns), device);

  ProgressBar progress("sample", 0, std::ssize(rounds) * request.steps, device.leads());
  int64_t done = 0;
  for (const Round& round : rounds) {
    Trajectory trajectory(unet, parameters, schedule, request,
                          {places.first + round.samples.first, round.samples.count},
                          noise.slice(0, round.samples));
    for (const auto& step : schedule.sampling_steps(request.solver, request.steps)) {
      trajectory.advance(step);
      device.sync();
      progress.update(++done);
      pause();
    }
    device.copy(trajectory.pictures(), results.slice(0, round.samples));
  }
  device.sum_over_ranks(results);

  Samples samples{results.channels_first().shape(), device.download(noise.channels_first()),
                  device.download(results.channels_first())};
  if (!std::ranges::all_of(samples.values, [](float value) { return std::isfinite(value); }))
    fail<SharedError>(
        "the samples are not finite, so none were written; the model has diverged, "
        "or its weights are damaged");
  return samples;
}

}  // namespace train

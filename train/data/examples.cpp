#include "train/data/examples.hpp"

namespace train {
namespace {

// Above every seed that a config can give, so no run trains on the held-out noise.
constexpr uint64_t kHeldOutSeed = uint64_t{1} << 63;

double fraction(uint64_t bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }

void add(Examples& examples, const Dataset& dataset, int64_t picture,
         const std::vector<float>& pixels, int64_t number, int64_t timestep) {
  examples.pixels.insert(examples.pixels.end(), pixels.begin(), pixels.end());
  if (!dataset.labels().empty()) examples.labels.push_back(dataset.labels()[picture]);
  examples.timesteps.push_back(timestep);
  examples.numbers.push_back(number);
}

}  // namespace

TrainingExamples::TrainingExamples(const Dataset& dataset, const Framing& framing, Options options)
    : dataset_(dataset),
      framing_(framing),
      options_(options),
      order_(dataset, framing.buckets, options.seed, options.batch),
      workers_(dataset.fixed_shape() ? 0 : workers_for(options.ranks)) {}

std::vector<float> TrainingExamples::pixels_of(int64_t picture, int64_t number) const {
  const uint64_t bits = draw(options_.seed, Purpose::framing, number);
  const Crop crop{framing_.crops_at_random ? fraction(bits) : 0.5, framing_.flips && bits % 2 == 1};
  return fit_picture(dataset_.picture(picture), framing_.buckets.nearest(dataset_.size_of(picture)),
                     framing_.channels, crop);
}

void TrainingExamples::prepare(Span numbers) {
  if (dataset_.fixed_shape()) return;  // they are in memory already
  for (int64_t number = numbers.first; number < numbers.first + numbers.count; ++number) {
    const int64_t picture = order_.picture_for(number);
    prepared_[number] = {picture,
                         workers_.submit([=, this] { return pixels_of(picture, number); })};
  }
}

Shape TrainingExamples::shape_of(Span numbers) {
  const auto ready = prepared_.find(numbers.first);
  const int64_t picture = ready != prepared_.end() ? ready->second.picture
                          : numbers.count > 0      ? order_.picture_for(numbers.first)
                                                   : 0;
  const Size size = framing_.buckets.nearest(dataset_.size_of(picture));
  return {numbers.count, size.height, size.width, framing_.channels};
}

Examples TrainingExamples::take(Span numbers) {
  Examples examples{.shape = shape_of(numbers), .seed = options_.seed};
  examples.pixels.reserve(element_count(examples.shape));
  for (int64_t number = numbers.first; number < numbers.first + numbers.count; ++number) {
    const auto ready = prepared_.extract(number);
    const int64_t picture = ready ? ready.mapped().picture : order_.picture_for(number);
    const uint64_t timestep = draw(options_.seed, Purpose::timestep, number) % options_.timesteps;
    add(examples, dataset_, picture,
        ready ? ready.mapped().pixels.get() : pixels_of(picture, number), number,
        static_cast<int64_t>(timestep));
    if (!examples.labels.empty() &&
        fraction(draw(options_.seed, Purpose::label_dropout, number)) < options_.label_dropout)
      examples.labels.back() = options_.no_class_label;
  }
  return examples;
}

Examples held_out_examples(const Dataset& dataset, Span pictures, int64_t total, int64_t timesteps,
                           Size size, int64_t channels) {
  Examples examples{.shape = {pictures.count, size.height, size.width, channels},
                    .seed = kHeldOutSeed};
  for (int64_t picture = pictures.first; picture < pictures.first + pictures.count; ++picture)
    add(examples, dataset, picture, fit_picture(dataset.picture(picture), size, channels), picture,
        (2 * picture + 1) * timesteps / (2 * total));
  return examples;
}

}  // namespace train

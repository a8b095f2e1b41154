#include "train/data/examples.hpp"

#include <numeric>

#include "train/data/draw.hpp"
#include "train/data/resize.hpp"

namespace train {
namespace {

// Above every seed that a config can give, so no run trains on the held-out noise.
constexpr uint64_t kHeldOutSeed = uint64_t{1} << 63;

Loaded load_example(const Dataset& dataset, const Framing& framing, int64_t picture, uint64_t seed,
                    int64_t number, bool drops_caption) {
  const uint64_t bits = draw(seed, Purpose::framing, number);
  const Crop crop{framing.crops_at_random ? fraction(bits) : 0.5, framing.flips && bits % 2 == 1};
  const LatentCache* latents = dataset.latents();
  if (latents == nullptr)
    return {fit_picture(dataset.picture(picture), dataset.fitted_size(picture, framing.buckets),
                        framing.channels, crop)};
  const Sample sample = dataset.sample(picture);
  Loaded loaded{latents->sample(sample.row, crop.is_flipped, seed, number)};
  if (const TextCache* texts = dataset.texts())
    loaded.text = texts->embedding(drops_caption ? "" : sample.description.caption.value_or(""));
  return loaded;
}

Examples begin_examples(const Dataset& dataset, Shape shape, uint64_t seed) {
  Examples examples{.shape = std::move(shape), .seed = seed};
  examples.pixels.reserve(element_count(examples.shape));
  if (const TextCache* texts = dataset.texts()) {
    examples.text_shape = {examples.shape[0], texts->length(), texts->width()};
    examples.text.reserve(element_count(examples.text_shape));
  }
  return examples;
}

void add(Examples& examples, const Dataset& dataset, int64_t picture, const Loaded& loaded,
         int64_t number, int64_t timestep) {
  examples.pixels.insert(examples.pixels.end(), loaded.pixels.begin(), loaded.pixels.end());
  examples.text.insert(examples.text.end(), loaded.text.begin(), loaded.text.end());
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

bool TrainingExamples::drops_condition(int64_t number) const {
  return fraction(draw(options_.seed, Purpose::dropout, number)) < options_.dropout;
}

Loaded TrainingExamples::load(int64_t picture, int64_t number) const {
  return load_example(dataset_, framing_, picture, options_.seed, number, drops_condition(number));
}

void TrainingExamples::prepare(Span numbers) {
  if (dataset_.fixed_shape()) return;  // they are in memory already
  for (int64_t number = numbers.first; number < numbers.first + numbers.count; ++number) {
    const int64_t picture = order_.picture_for(number);
    prepared_[number] = {picture, workers_.submit([=, this] { return load(picture, number); })};
  }
}

Shape TrainingExamples::shape_of(Span numbers) {
  const auto ready = prepared_.find(numbers.first);
  const int64_t picture = ready != prepared_.end() ? ready->second.picture
                          : numbers.count > 0      ? order_.picture_for(numbers.first)
                                                   : 0;
  const Size size = dataset_.fitted_size(picture, framing_.buckets);
  return {numbers.count, size.height, size.width, framing_.channels};
}

Examples TrainingExamples::take(Span numbers) {
  Examples examples = begin_examples(dataset_, shape_of(numbers), options_.seed);
  for (int64_t number = numbers.first; number < numbers.first + numbers.count; ++number) {
    const auto ready = prepared_.extract(number);
    const int64_t picture = ready ? ready.mapped().picture : order_.picture_for(number);
    const uint64_t timestep = draw(options_.seed, Purpose::timestep, number) % options_.timesteps;
    add(examples, dataset_, picture, ready ? ready.mapped().loaded.get() : load(picture, number),
        number, static_cast<int64_t>(timestep));
    if (!examples.labels.empty() && drops_condition(number))
      examples.labels.back() = options_.no_class_label;
  }
  return examples;
}

HeldOutExamples::HeldOutExamples(const Dataset& dataset, int64_t count, int64_t timesteps,
                                 Size size, int64_t channels)
    : dataset_(dataset), framing_{Buckets(size), channels}, pictures_(dataset.size()) {
  const auto size_of = [&](int64_t picture) {
    return dataset.fitted_size(picture, framing_.buckets);
  };
  std::iota(pictures_.begin(), pictures_.end(), 0);
  // Files come sorted by class, and IDX sets shuffled.
  if (!dataset.fixed_shape())
    std::ranges::sort(pictures_, {},
                      [](int64_t picture) { return draw(kHeldOutSeed, Purpose::order, picture); });
  pictures_.resize(count);
  for (int64_t place = 0; place < count; ++place)
    timesteps_[pictures_[place]] = (2 * place + 1) * timesteps / (2 * count);
  std::ranges::stable_sort(pictures_, {}, size_of);
  for (int64_t place = 0; place < count; ++place) {
    if (place == 0 || size_of(pictures_[place]) != size_of(pictures_[place - 1]))
      groups_.push_back({place, 0});
    ++groups_.back().count;
  }
}

Examples HeldOutExamples::take(Span places) const {
  const Size size =
      dataset_.fitted_size(places.count > 0 ? pictures_[places.first] : 0, framing_.buckets);
  Examples examples = begin_examples(
      dataset_, {places.count, size.height, size.width, framing_.channels}, kHeldOutSeed);
  for (const int64_t picture : std::span(pictures_).subspan(places.first, places.count))
    add(examples, dataset_, picture,
        load_example(dataset_, framing_, picture, kHeldOutSeed, picture, false), picture,
        timesteps_.at(picture));
  return examples;
}

}  // namespace train

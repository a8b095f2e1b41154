#include "train/data/examples.hpp"

#include <numeric>

#include "train/base/purpose.hpp"

namespace train {
namespace {

// Above every seed that a config can give, so no run trains on the held-out noise.
constexpr uint64_t kHeldOutSeed = uint64_t{1} << 63;

// A hash of the arguments, by SplitMix64's finaliser.
uint64_t draw(uint64_t seed, Purpose purpose, uint64_t first, uint64_t second = 0) {
  uint64_t state = 0;
  for (const uint64_t word : {seed, static_cast<uint64_t>(purpose), first, second}) {
    state = (state ^ word) + 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    state ^= state >> 31;
  }
  return state;
}

Examples none_yet(const Dataset& dataset, int64_t count, uint64_t seed) {
  Examples examples{.shape = dataset.shape, .seed = seed};
  examples.shape[0] = count;
  examples.pixels.reserve(element_count(examples.shape));
  return examples;
}

void add(Examples& examples, const Dataset& dataset, int64_t picture, int64_t number,
         int64_t timestep) {
  const int64_t elements = dataset.picture_elements();
  for (const uint8_t value : std::span(dataset.pixels).subspan(picture * elements, elements))
    examples.pixels.push_back(static_cast<float>(value) / 127.5F - 1);
  if (!dataset.labels.empty()) examples.labels.push_back(dataset.labels[picture]);
  examples.timesteps.push_back(timestep);
  examples.numbers.push_back(number);
}

}  // namespace

int64_t TrainingExamples::picture_for(int64_t number) {
  if (const int64_t epoch = number / dataset_.size(); epoch != epoch_) {
    epoch_ = epoch;
    order_.resize(dataset_.size());
    std::iota(order_.begin(), order_.end(), 0);
    for (uint64_t i = 1; i < order_.size(); ++i)
      std::swap(order_[i], order_[draw(options_.seed, Purpose::order, epoch, i) % (i + 1)]);
  }
  return order_[number % dataset_.size()];
}

Examples TrainingExamples::take(Span numbers) {
  Examples examples = none_yet(dataset_, numbers.count, options_.seed);
  for (int64_t number = numbers.first; number < numbers.first + numbers.count; ++number) {
    const uint64_t timestep = draw(options_.seed, Purpose::timestep, number) % options_.timesteps;
    add(examples, dataset_, picture_for(number), number, static_cast<int64_t>(timestep));
    const double chance =
        static_cast<double>(draw(options_.seed, Purpose::label_dropout, number) >> 11) * 0x1p-53;
    if (!examples.labels.empty() && chance < options_.label_dropout)
      examples.labels.back() = options_.no_class_label;
  }
  return examples;
}

Examples held_out_examples(const Dataset& dataset, Span pictures, int64_t total,
                           int64_t timesteps) {
  Examples examples = none_yet(dataset, pictures.count, kHeldOutSeed);
  for (int64_t picture = pictures.first; picture < pictures.first + pictures.count; ++picture)
    add(examples, dataset, picture, picture, (2 * picture + 1) * timesteps / (2 * total));
  return examples;
}

}  // namespace train

// Which picture, label and timestep each example gets. All of it follows from the seed and the
// example's number in the run, so it is the same on any rank and after any restart.
#pragma once

#include <map>

#include "train/data/order.hpp"
#include "train/data/workers.hpp"

namespace train {

struct Examples {
  Shape shape;                // [N,H,W,C]
  std::vector<float> pixels;  // in -1..1
  std::vector<int64_t> labels, timesteps;
  // The noise is drawn on the device, from these.
  uint64_t seed = 0;
  std::vector<int64_t> numbers;
};

// How pictures are fitted to a model.
struct Framing {
  Buckets buckets;
  int64_t channels;
  bool crops_at_random = false, flips = false;
};

class TrainingExamples {
 public:
  struct Options {
    uint64_t seed;
    int64_t batch, timesteps;
    double label_dropout;
    int64_t no_class_label;
    int ranks;  // that share this host's processors
  };
  TrainingExamples(const Dataset& dataset, const Framing& framing, Options options);

  // Starts to decode them on other threads. They wait in memory until they are taken.
  void prepare(Span numbers);
  // The numbers must lie in one batch.
  Examples take(Span numbers);
  Shape shape_of(Span numbers);

 private:
  struct Prepared {
    int64_t picture;
    std::future<std::vector<float>> pixels;
  };

  std::vector<float> pixels_of(int64_t picture, int64_t number) const;

  const Dataset& dataset_;
  const Framing& framing_;
  Options options_;
  Order order_;
  std::map<int64_t, Prepared> prepared_;  // by number
  Workers workers_;
};

// Some of the first `total` pictures, at their centres, with their own labels, fixed noise, and
// timesteps spread evenly over the schedule: the same test for every run.
Examples held_out_examples(const Dataset& dataset, Span pictures, int64_t total, int64_t timesteps,
                           Size size, int64_t channels);

}  // namespace train

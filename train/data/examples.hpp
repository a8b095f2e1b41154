// Which picture, label and timestep each example gets. All of it follows from the seed and the
// example's number in the run, so it is the same on any rank and after any restart.
#pragma once

#include <vector>

#include "train/data/dataset.hpp"

namespace train {

struct Examples {
  Shape shape;                // [N,H,W,C]
  std::vector<float> pixels;  // in -1..1
  std::vector<int64_t> labels, timesteps;
  // The noise is drawn on the device, from these.
  uint64_t seed = 0;
  std::vector<int64_t> numbers;
};

// Runs through the data in a new order each epoch. A batch may span two epochs, so none is short.
class TrainingExamples {
 public:
  struct Options {
    uint64_t seed;
    int64_t timesteps;
    double label_dropout;
    int64_t no_class_label;
  };
  TrainingExamples(const Dataset& dataset, Options options)
      : dataset_(dataset), options_(options) {}

  Examples take(Span numbers);

 private:
  int64_t picture_for(int64_t number);

  const Dataset& dataset_;
  Options options_;
  int64_t epoch_ = -1;
  std::vector<int64_t> order_;
};

// Some of the first `total` pictures, with their own labels, fixed noise, and timesteps spread
// evenly over the schedule: the same test for every run.
Examples held_out_examples(const Dataset& dataset, Span pictures, int64_t total, int64_t timesteps);

}  // namespace train

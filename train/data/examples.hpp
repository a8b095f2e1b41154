// Which picture, condition and timestep each example gets. All of it follows from the seed and the
// example's number in the run, so it is the same on any rank and after any restart.
#pragma once

#include <map>

#include "train/data/buckets.hpp"
#include "train/data/order.hpp"
#include "train/data/workers.hpp"

namespace train {

struct Examples {
  Shape shape;                // [N,H,W,C]
  std::vector<float> pixels;  // in -1..1, or scaled latents
  std::vector<int64_t> labels, timesteps;
  Shape text_shape;  // [N,tokens,width]; empty if there is no text
  std::vector<float> text;
  // The noise is drawn on the device, from these.
  uint64_t seed = 0;
  std::vector<int64_t> numbers;
};

// How pictures are fitted to a model. Latents keep their size.
struct Framing {
  Buckets buckets;
  int64_t channels;
  bool crops_at_random = false, flips = false;
};

// What is read from files for one example.
struct Loaded {
  std::vector<float> pixels, text;
};

class TrainingExamples {
 public:
  struct Options {
    uint64_t seed;
    int64_t batch, timesteps;
    double dropout;  // of the label or the caption
    int64_t no_class_label;
    int ranks;  // that share this host's processors
  };
  TrainingExamples(const Dataset& dataset, const Framing& framing, Options options);

  // Starts to load them on other threads. They wait in memory until they are taken.
  void prepare(Span numbers);
  // The numbers must lie in one batch.
  Examples take(Span numbers);
  Shape shape_of(Span numbers);

 private:
  struct Prepared {
    int64_t picture;
    std::future<Loaded> loaded;
  };

  bool drops_condition(int64_t number) const;
  Loaded load(int64_t picture, int64_t number) const;

  const Dataset& dataset_;
  const Framing& framing_;
  Options options_;
  Order order_;
  std::map<int64_t, Prepared> prepared_;  // by number
  Workers workers_;
};

// Some pictures of a data set, at their centres, with their own conditions, fixed noise, and
// timesteps spread evenly over the schedule: the same test for every run.
class HeldOutExamples {
 public:
  HeldOutExamples(const Dataset& dataset, int64_t count, int64_t timesteps, Size size,
                  int64_t channels);

  int64_t count() const { return std::ssize(pictures_); }
  // Runs of places whose examples have one size.
  const std::vector<Span>& groups() const { return groups_; }
  // The places must lie in one group.
  Examples take(Span places) const;

 private:
  const Dataset& dataset_;
  Framing framing_;
  std::vector<int64_t> pictures_;         // by place
  std::map<int64_t, int64_t> timesteps_;  // by picture
  std::vector<Span> groups_;
};

}  // namespace train

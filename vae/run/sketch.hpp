// A few numbers that stand for some tensors, by which ranks notice that theirs differ. They come
// from an even grid of values, each with a sign of its own, so a change of order shows too.
#pragma once

#include "vae/graph/task.hpp"

namespace ht::vae {

constexpr int64_t kSampledValues = 16384;

struct Sketch {
  double first = 0, second = 0, norm = 0;

  // Values that are not finite pass, since those have a check of their own or are allowed.
  bool differs_from(const Sketch& other, double tolerance) const;
};

// `room` holds kSampledValues floats on the stream's device. Absent views are left out.
Sketch sketch_of(std::span<const View> tensors, bool are_on_host, const View& room, Stream& stream);

}  // namespace ht::vae

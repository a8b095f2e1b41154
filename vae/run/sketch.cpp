#include "vae/run/sketch.hpp"

#include <cmath>

#include "vae/schedule/council.hpp"

namespace ht::vae {
namespace {

View thinned(View view, int64_t most) {
  while (view.elements() > most) {
    const auto dim = static_cast<int>(std::ranges::max_element(view.dims()) - view.dims().begin());
    view = view.sliced(dim, 0, divide_up(view.shape[dim], 2), 2);
  }
  return view;
}

std::vector<float> sample(std::span<const View> tensors, std::byte* room, Stream& stream) {
  int64_t count = 0;
  for (const View& tensor : tensors) {
    if (!tensor) continue;
    const View some = thinned(tensor, kSampledValues / std::ssize(tensors));
    const View place = View::dense(room + count * size_of(DType::f32), DType::f32, some.dims());
    launch_on(stream, Elementwise{Formula::copy, {some}, place});
    count += some.elements();
  }
  std::vector<float> values(count);
  copy_now(stream, values.data(), room, count * sizeof(float));
  return values;
}

}  // namespace

bool Sketch::differs_from(const Sketch& other, double tolerance) const {
  return std::hypot(first - other.first, second - other.second) >
             tolerance * std::max(norm, other.norm) &&
         std::isfinite(norm + other.norm);
}

Sketch sketch_of(std::span<const View> tensors, bool are_on_host, const View& room,
                 Stream& stream) {
  std::vector<float> values;
  if (are_on_host) {
    Stream host({.threads = 1, .immediate = 1});
    std::vector<float> beside(kSampledValues);
    values = sample(tensors, reinterpret_cast<std::byte*>(beside.data()), host);
  } else {
    values = sample(tensors, room.data, stream);
  }
  Sketch sketch;
  uint64_t signs = 0;
  for (const double value : values) {
    signs = add_to_digest(signs, 0);
    sketch.first += (signs & 1) != 0 ? value : -value;
    sketch.second += (signs & 2) != 0 ? value : -value;
    sketch.norm += value * value;
  }
  sketch.norm = std::sqrt(sketch.norm);
  return sketch;
}

}  // namespace ht::vae

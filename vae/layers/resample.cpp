// Moves values between channels and pixels. The ops come in pairs, of which each is the other's
// gradient.
#include "vae/graph/task.hpp"
#include "vae/layers/layers.hpp"

namespace ht::vae {
namespace {

// y = scale times the sum of the terms, in order and rounded once.
void add_up(Task& task, std::vector<View> terms, float scale, const View& y) {
  constexpr ptrdiff_t kMostTerms = kMaxGpuElementwiseInputs;
  if (terms.size() == 1) return task.map(Formula::scaled, std::move(terms), y, scale);
  const View total = task.scratch(DType::f32, y.dims());
  while (terms.size() > 1) {
    const auto end = terms.begin() + std::min(kMostTerms, std::ssize(terms));
    task.map(Formula::sum, {terms.begin(), end}, total);
    terms.erase(terms.begin() + 1, end);
    terms.front() = total;
  }
  task.map(Formula::scaled, {total}, y, scale);
}

View every(const View& view, int64_t first, int64_t step) {
  return view.sliced(3, first, view.shape[3] / step, step);
}

Value spread(Builder& b, Value x, int64_t times, float scale) {
  const Extent in = b.extent(x);
  return b.add(Role::inlined, in.with_channels(in.channels * times), {x},
               {[=](Task& task, const View& y) {
                 const View from = task.read(0);
                 for (int64_t copy = 0; copy < times; ++copy)
                   task.map(Formula::scaled, {from}, every(y, copy, times), scale);
               }});
}

Value fold(Builder& b, Value x, int64_t size, float scale) {
  const Extent in = b.extent(x);
  return b.add(Role::inlined, in.with_channels(in.channels / size), {x},
               {[=](Task& task, const View& y) {
                 const View from = task.read(0);
                 std::vector<View> terms;
                 terms.reserve(size);
                 for (int64_t term = 0; term < size; ++term)
                   terms.push_back(every(from, term, size));
                 add_up(task, std::move(terms), scale, y);
               }});
}

int64_t offset_of(Shuffle shuffle, int corner) {
  return corner / 2 * shuffle.down + corner % 2 * shuffle.across;
}

Value scatter(Builder& b, Value x, Shuffle shuffle, float scale) {
  const Extent in = b.extent(x);
  const auto run = [=](Task& task, const View& y) {
    const View small = task.read(0);
    const Range rows = task.band().rows;
    for (int corner = 0; corner < 4; ++corner) {
      const int64_t skipped = (rows.first + corner / 2) % 2;
      const int64_t count = divide_up(rows.count - skipped, 2);
      const View from = every(small, offset_of(shuffle, corner), shuffle.step);
      task.map(scale == 1 ? Formula::copy : Formula::scaled,
               {from.sliced(1, (rows.first + skipped) / 2 - rows.first / 2, count)},
               y.sliced(1, skipped, count, 2).sliced(2, corner % 2, in.columns, 2), scale);
    }
  };
  const auto reach = [](Band band, const Stream&) {
    const int64_t first = band.rows.first / 2;
    return std::vector<Need>{{0, {band.frame, {first, divide_up(band.rows.end(), 2) - first}}}};
  };
  return b.add(Role::inlined,
               {in.frames, 2 * in.rows, 2 * in.columns, in.channels / shuffle.step, in.dtype}, {x},
               {run, reach});
}

Value gather(Builder& b, Value x, Shuffle shuffle, float scale, Role role) {
  const Extent in = b.extent(x);
  const auto run = [=](Task& task, const View& y) {
    const View large = task.read(0);
    for (int64_t offset = 0; offset < shuffle.step; ++offset) {
      std::vector<View> terms;
      for (int corner = 0; corner < 4; ++corner)
        if (offset_of(shuffle, corner) == offset)
          terms.push_back(
              large.sliced(1, corner / 2, y.shape[1], 2).sliced(2, corner % 2, y.shape[2], 2));
      add_up(task, std::move(terms), scale, every(y, offset, shuffle.step));
    }
  };
  const auto reach = [](Band band, const Stream&) {
    return std::vector<Need>{{0, {band.frame, {2 * band.rows.first, 2 * band.rows.count}}}};
  };
  return b.add(role, {in.frames, in.rows / 2, in.columns / 2, in.channels * shuffle.step, in.dtype},
               {x}, {run, reach});
}

}  // namespace

Value repeat_channels(Builder& b, Value x, int64_t times) {
  if (times == 1) return x;
  const Value y = spread(b, x, times, 1);
  b.on_backward(y, {}, [=, &b](Value dy) { b.add_gradient(x, fold(b, dy, times, 1)); });
  return y;
}

Value mean_of_channels(Builder& b, Value x, int64_t size) {
  if (size == 1) return x;
  const float scale = 1.F / static_cast<float>(size);
  const Value y = fold(b, x, size, scale);
  b.on_backward(y, {}, [=, &b](Value dy) { b.add_gradient(x, spread(b, dy, size, scale)); });
  return y;
}

Value enlarge(Builder& b, Value x, Shuffle shuffle) {
  const Value y = scatter(b, x, shuffle, 1);
  // Kept, since it is up to four times smaller than what it is made from.
  b.on_backward(y, {},
                [=, &b](Value dy) { b.add_gradient(x, gather(b, dy, shuffle, 1, Role::tiled)); });
  return y;
}

Value shrink(Builder& b, Value x, Shuffle shuffle) {
  const float scale = static_cast<float>(shuffle.step) / 4;
  const Value y = gather(b, x, shuffle, scale, Role::inlined);
  b.on_backward(y, {}, [=, &b](Value dy) { b.add_gradient(x, scatter(b, dy, shuffle, scale)); });
  return y;
}

}  // namespace ht::vae

// How Winograd's passes cut a batch into tiles.
#pragma once

#include "kernels/conv/correlation.hpp"
#include "kernels/conv/winograd_simd.hpp"

namespace ht::winograd {

constexpr int kTaps = 9;

// Its weights cost little to read again, so shorter runs of tiles serve it better.
inline bool is_narrow(const Correlation& op) { return op.inputs() * op.outputs() <= 128 * 64; }

// An odd number of cache lines, so that the 36 points of a tile fall in different cache sets.
inline int64_t point_stride(int64_t floats) {
  return (divide_up(floats, kMaxLanes) | 1) * kMaxLanes;
}

// The 4x4 output tiles of a batch, in reading order.
class Tiling {
 public:
  struct Place {
    int64_t sample, h, w;
  };

  explicit Tiling(const Correlation& op)
      : rows_above_(op.first_row % kWinogradTile),
        down_(op.y.shape[1] == 0 ? 0 : divide_up(rows_above_ + op.y.shape[1], kWinogradTile)),
        across_(divide_up(op.y.shape[2], kWinogradTile)),
        count_(op.y.shape[0] * down_ * across_) {}

  int64_t count() const { return count_; }

  // Of the rectangle that a run covers, if it starts a row or ends in the same one.
  int64_t height_of(int64_t tiles) const { return divide_up(tiles, across_) * kWinogradTile; }
  int64_t width_of(int64_t tiles) const { return std::min(tiles, across_) * kWinogradTile; }

  Place operator[](int64_t tile) const {
    Place found{};
    for_each({tile, 1}, [&](int64_t, Place place) { found = place; });
    return found;
  }

  // Calls visit(index within the run, place).
  template <class Visit>
  void for_each(Range run, const Visit& visit) const {
    Digits digits(run.first);
    int64_t col = digits.take(across_);
    int64_t row = digits.take(down_);
    int64_t sample = digits.rest();
    for (int64_t index = 0; index < run.count; ++index) {
      visit(index, Place{sample, row * kWinogradTile - rows_above_, col * kWinogradTile});
      if (++col < across_) continue;
      col = 0;
      if (++row < down_) continue;
      row = 0;
      ++sample;
    }
  }

 private:
  int64_t rows_above_, down_, across_, count_;
};

inline ImageTile input_tile(const Correlation& op, Tiling::Place place, Range channels) {
  return {Image::of(op.x, place.sample, channels.first), place.h - op.pad_top,
          place.w - op.pad_left, channels.count};
}

inline ImageTile output_tile(const Correlation& op, Tiling::Place place, Range channels) {
  return {Image::of(op.y, place.sample, channels.first), place.h, place.w, channels.count};
}

}  // namespace ht::winograd

#include "train/data/buckets.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace train {
namespace {

double log_aspect(Size size) {
  return std::log(static_cast<double>(size.width) / static_cast<double>(size.height));
}

}  // namespace

Buckets Buckets::around(Size size, int64_t multiple) {
  constexpr int64_t kLongest = 4;
  const int64_t area = size.width * size.height;
  const auto eighth = static_cast<uint64_t>(std::sqrt(area) / 8);
  const int64_t step =
      std::max<int64_t>(static_cast<int64_t>(std::bit_floor(eighth)) / multiple, 1) * multiple;
  Buckets buckets(size);
  for (int64_t side = step; side * side <= kLongest * area; side += step)
    if (const int64_t other = area / side / step * step;
        std::max(side, other) <= kLongest * std::min(side, other))
      buckets.sizes_.insert(buckets.sizes_.end(), {{side, other}, {other, side}});
  return buckets;
}

Size Buckets::nearest(Size picture) const {
  return std::ranges::min(
      sizes_, {}, [&](Size size) { return std::abs(log_aspect(size) - log_aspect(picture)); });
}

}  // namespace train

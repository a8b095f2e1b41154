#include "tests/support/layout.hpp"

#include <algorithm>
#include <numeric>

namespace ht::test {

Shape strides_for(const Shape& shape, Layout layout) {
  const size_t rank = shape.size();
  std::vector<size_t> fastest_first(rank);
  std::iota(fastest_first.rbegin(), fastest_first.rend(), 0);
  if (layout == Layout::channels_first && rank >= 2)
    std::rotate(fastest_first.begin(), fastest_first.begin() + 1,
                fastest_first.end() - (rank > 2 ? 1 : 0));

  const bool has_gaps = layout == Layout::gaps || layout == Layout::padded_rows;
  Shape strides(rank);
  int64_t stride = layout == Layout::gaps ? 2 : 1;
  for (const size_t dim : fastest_first) {
    const bool flips =
        layout == Layout::reversed || (layout == Layout::reversed_rows && dim + 1 < rank);
    strides[dim] = flips ? -stride : stride;
    stride = stride * shape[dim] + (has_gaps ? 3 : 0);
  }
  return strides;
}

}  // namespace ht::test

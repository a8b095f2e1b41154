// The ways in which a test can lay a tensor out in memory.
#pragma once

#include <optional>

#include "tests/support/random.hpp"

namespace ht::test {

// All but `dense` also start one element past an aligned address.
enum class Layout {
  dense,
  misaligned,
  channels_first,  // the last dimension is the slowest after the first; a matrix is transposed
  padded_rows,     // a last stride of 1, and gaps along every other dimension
  gaps,            // along every dimension
  reversed,        // every stride is negative
  reversed_rows,   // every stride but the last is negative
};
inline constexpr int kLayoutCount = 7;

Shape strides_for(const Shape& shape, Layout layout);

// Hands each operand of a call its layout: the same one, or each its own.
class Layouts {
 public:
  Layouts(Layout layout = Layout::dense) : fixed_(layout) {}
  explicit Layouts(Random random) : random_(random) {}

  Layout next() {
    return random_ ? static_cast<Layout>(random_->between(0, kLayoutCount - 1)) : fixed_;
  }

 private:
  Layout fixed_ = Layout::dense;
  std::optional<Random> random_;
};

}  // namespace ht::test

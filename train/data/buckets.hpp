#pragma once

#include "train/data/picture.hpp"

namespace train {

// The sizes of about one area that pictures are sorted into, by their shapes.
class Buckets {
 public:
  // Only this size.
  explicit Buckets(Size size) : sizes_{size} {}
  // Up to 4 times as long as they are wide, with sides that are multiples of `multiple`.
  static Buckets around(Size size, int64_t multiple);

  Size nearest(Size picture) const;

 private:
  std::vector<Size> sizes_;
};

}  // namespace train

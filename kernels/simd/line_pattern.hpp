// The cache lines of a block of a tensor, for the micro-kernel to ask for before they are needed.
// The processor's own prefetcher sees neither the short runs of such a block, nor what comes after
// a stretch of arithmetic. All this is a hint: a wrong address costs time, and changes nothing.
#pragma once

#include <vector>

#include "runtime/arithmetic.hpp"
#include "runtime/view.hpp"

namespace ht {

constexpr int64_t kLineBytes = 64;

struct Lines {
  uintptr_t base = 0;
  const int32_t* offsets = nullptr;  // in lines
  int64_t count = 0;

  Lines part(int64_t index, int64_t parts) const {
    const int64_t first = count * index / parts;
    return {base, offsets + first, count * (index + 1) / parts - first};
  }
};

class LinePattern {
 public:
  LinePattern() = default;
  // Of blocks that are `shape` long in each of the tensor's dimensions. It is empty where the
  // tensor is small enough to be in the cache, or the block is too large to stay there.
  LinePattern(const View& tensor, std::initializer_list<int64_t> shape);

  // The block that starts at this index, which may lie outside.
  template <class... Index>
  Lines at(Index... index) const {
    int64_t offset = 0, dim = 0;
    ((offset += index * strides_[dim++]), ...);
    return {start_ + offset, offsets_.data(), std::ssize(offsets_)};
  }

 private:
  uintptr_t start_ = 0;
  std::array<int64_t, HT_MAX_RANK> strides_{};  // in bytes
  std::vector<int32_t> offsets_;
};

}  // namespace ht

// Flat arrays that are cut into a part for each rank.
#pragma once

#include <span>
#include <vector>

#include "comm/control/digest.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/dtype.hpp"
#include "runtime/view.hpp"

namespace ht {

using Bytes = std::span<std::byte>;

// In rank order.
class Partition {
 public:
  static Partition even(int64_t total, int size) {
    Partition partition;
    partition.ends_.reserve(size);
    for (int rank = 0; rank < size; ++rank) partition.add_part(even_part(total, size, rank).count);
    return partition;
  }

  void add_part(int64_t count) { ends_.push_back(total() + count); }
  int size() const { return static_cast<int>(ends_.size()); }
  int64_t total() const { return ends_.empty() ? 0 : ends_.back(); }
  Range operator[](int rank) const {
    const int64_t first = rank == 0 ? 0 : ends_[rank - 1];
    return {first, ends_[rank] - first};
  }

  bool is_equal() const {
    for (int rank = 1; rank < size(); ++rank)
      if ((*this)[rank].count != ends_[0]) return false;
    return true;
  }

  uint64_t digest() const {
    uint64_t digest = 0;
    for (const int64_t end : ends_) digest = add_to_digest(digest, end);
    return digest;
  }

 private:
  std::vector<int64_t> ends_;
};

inline Bytes bytes_of(std::byte* data, DType dtype, Range elements) {
  return {data + elements.first * size_of(dtype),
          static_cast<size_t>(elements.count * size_of(dtype))};
}

inline Bytes bytes_of(const View& dense) {
  return bytes_of(dense.data, dense.dtype, {0, dense.elements()});
}

// A whole array, and this rank's part of it, which may be that part's place in the whole.
struct Split {
  DType dtype;
  std::byte *whole, *part;
  Partition partition;

  static Split in_place(DType dtype, std::byte* whole, Partition partition, int rank) {
    return {dtype, whole, bytes_of(whole, dtype, partition[rank]).data(), std::move(partition)};
  }

  Bytes all() const { return bytes_of(whole, dtype, {0, partition.total()}); }
  Bytes place_of(int rank) const { return bytes_of(whole, dtype, partition[rank]); }
  Bytes own(int rank) const { return bytes_of(part, dtype, {0, partition[rank].count}); }
};

}  // namespace ht

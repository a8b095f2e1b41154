// The two patterns behind the collectives and the shards. Both run on a stream's thread.
#pragma once

#include <vector>

#include "comm/group.hpp"
#include "kernels/elementwise/formula.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/view.hpp"

namespace ht {

// A flat array cut into a part for each rank, in rank order.
class Partition {
 public:
  Partition() = default;
  static Partition even(int64_t total, int size);

  void add_part(int64_t count) { ends_.push_back(total() + count); }
  int64_t total() const { return ends_.empty() ? 0 : ends_.back(); }
  Range operator[](int rank) const {
    const int64_t first = rank == 0 ? 0 : ends_[rank - 1];
    return {first, ends_[rank] - first};
  }
  uint64_t digest() const;

 private:
  std::vector<int64_t> ends_;
};

// Folds `value` into a running digest.
constexpr uint64_t add_to_digest(uint64_t digest, uint64_t value) {
  const uint64_t mixed = (digest ^ value) * 0x9e3779b97f4a7c15;
  return (mixed ^ mixed >> 29) + 1;
}

// The bytes of some elements.
inline std::span<std::byte> bytes_of(std::byte* data, DType dtype, Range elements) {
  return {data + elements.first * size_of(dtype),
          static_cast<size_t>(elements.count * size_of(dtype))};
}

// Fills each rank's place in `whole` from its `part`, which may be that place.
void gather_parts(const Channel& channel, const Partition& partition, DType dtype, std::byte* part,
                  std::byte* whole);

struct Reduction {
  Formula formula;
  int contributors;  // the ranks from 0 whose data counts
  bool accumulates;  // whether `part` holds an earlier result, which then comes first
};

// Sends each place in `whole` to its owner, which folds what it gets into `part` in rank order.
// This moves the bytes of a ring reduce-scatter, but the order of a sum does not depend on who
// owns it.
void reduce_to_owners(const Channel& channel, const Partition& partition, DType dtype,
                      std::byte* whole, std::byte* part, Reduction reduction);

}  // namespace ht

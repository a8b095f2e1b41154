// The L2 norm of sharded arrays. Each block's squares are summed by its owner, and all ranks add
// those sums in the blocks' order.
#pragma once

#include "comm/group.hpp"
#include "comm/shards/layout.hpp"
#include "runtime/memory.hpp"

namespace ht {

class ShardedNorm {
 public:
  ShardedNorm(const ShardLayout& layout, const Group& group, const Allocator& allocator);
  ~ShardedNorm() { last_.sync_quietly(); }
  ShardedNorm(const ShardedNorm&) = delete;
  ShardedNorm& operator=(const ShardedNorm&) = delete;

  // `arrays` has the kept elements of each parameter, or null.
  void take(std::span<const void* const> arrays, const ht_tensor* scale, const ht_tensor* norm,
            Stream& stream);

 private:
  const ShardLayout& layout_;
  const Group& group_;
  Allocator::Buffer block_sums_;
  int64_t block_count_ = 0;
  std::vector<Split> sums_by_unit_;
  Marker last_;
};

}  // namespace ht

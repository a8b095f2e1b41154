// Sharded parameters: this rank's storage, and the whole units that come and go.
#pragma once

#include "comm/buffer_pool.hpp"
#include "comm/group.hpp"
#include "comm/shard_layout.hpp"
#include "kernels/reduce/reduce.hpp"

namespace ht {

class Shards {
 public:
  Shards(const ht_shards_desc& desc, const Group& group, const Stream& stream);
  ~Shards();
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;

  Range range(int parameter, int rank) const;
  std::byte* local(int parameter, ht_shard_array array) const;
  std::byte* whole(int parameter, ht_shard_array array) const;

  void prefetch(int unit, Stream& stream);
  void acquire(int unit, Stream& stream);
  void release(int unit, Stream& stream);
  void begin_gradients(int unit, Stream& stream);
  void reduce_gradients(int unit, int contributors, Stream& stream);
  void zero_gradients(Stream& stream);
  void gradient_norm(const ht_tensor* scale, const ht_tensor* norm, Stream& stream);

 private:
  struct Unit {
    Allocator::Buffer local_values;
    Allocator::Buffer local_floats;  // the gradients, then each state
    std::byte* whole_values = nullptr;
    std::byte* whole_gradients = nullptr;
    Marker gathered;
    bool acquired = false;
  };

  const ShardLayout::Parameter& checked_parameter(int parameter, ht_shard_array array) const;
  Unit& checked_unit(int unit);
  int64_t local_float_count(int unit) const;
  void lay_out_norm();

  const Group group_;
  ShardLayout layout_;
  int states_;
  Allocator allocator_;
  std::vector<Unit> units_;
  BufferPool value_pool_, gradient_pool_;

  // The norm's partial sums, in the order of their blocks whoever owns them; a split a unit.
  Allocator::Buffer block_sums_;
  int64_t block_count_ = 0;
  std::vector<Split> sums_by_unit_;
  BlockSquares own_blocks_{{}, kShardBlock};

  Marker last_reduction_, last_norm_;
  Stream transfers_;  // last, so that it drains before the memory goes
};

}  // namespace ht

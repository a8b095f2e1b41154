// Sharded parameters: this rank's storage, and the whole units that come and go.
#pragma once

#include <set>

#include "comm/shards/agenda.hpp"
#include "comm/shards/buffer_pool.hpp"
#include "comm/shards/norm.hpp"
#include "comm/shards/values.hpp"

namespace ht {

class Shards : Agenda::Client {
 public:
  Shards(const ht_shards_desc& desc, const Group& group, std::shared_ptr<Agenda> agenda,
         const Stream& stream);
  virtual ~Shards();
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;

  void require_own_device(const Stream& stream) const;
  Range range(int parameter, int rank) const;
  std::byte* local(int parameter, ht_shard_array array) const;
  std::byte* whole(int parameter, ht_shard_array array) const;
  ht_parameter_place place(int parameter) const;

  // In gathering.cpp.
  void prefetch(int unit, Stream& stream);
  void acquire(int unit, Stream& stream);
  void release(int unit, Stream& stream);
  void expire(Stream& stream);
  void copy(int unit, void* data, size_t bytes, Stream& stream);

  // In reducing.cpp.
  void begin_gradients(int unit, Stream& stream);
  void overwrite_gradients(int unit, bool is_first, Stream& stream);
  void reduce_gradients(int unit, int contributors, Stream& stream);
  void offer_gradients(int unit, const uint8_t* used, Stream& stream);
  void finish_gradients(uint8_t* used, Stream& stream);
  void zero_gradients(Stream& stream);
  void gradient_norm(const ht_tensor* scale, const ht_tensor* norm, Stream& stream);
  void norm_of(const void* const* arrays, const ht_tensor* norm, Stream& stream);

 private:
  enum class Presence { absent, prefetched, acquired, expiring };
  struct Unit {
    Allocator::Buffer own_sums, states;
    std::byte* sums = nullptr;  // the local gradients
    bool has_new_sums = false;

    std::optional<BufferPool> own_pool;  // if it stays whole
    Presence presence = Presence::absent;
    std::byte* whole_values = nullptr;
    Marker gathered, released;

    std::byte* whole_gradients = nullptr;
    bool replaces_sums = false;  // at its next reduction
    std::deque<std::byte*> offered;
  };

  uint64_t digest() const override { return layout_.digest; }
  void gather(int unit, Form form, const std::vector<int>& askers, Stream& stream) override;
  void reduce(int unit, const std::vector<int>& contributors, const std::vector<int64_t>& unused,
              Stream& stream) override;
  void wait_for_transfers(Stream& stream) override;

  const ShardLayout::Parameter& checked_parameter(int parameter, ht_shard_array array) const;
  Unit& checked_unit(int unit);
  Unit& unit_without_gradients(int unit);
  Unit& unit_with_gradients(int unit);
  int64_t sum_bytes(int unit) const;
  std::byte* borrow(int unit, ht_shard_array array, int64_t bytes) const;
  BufferPool& pool_of(Unit& unit) { return unit.own_pool ? *unit.own_pool : value_pool_; }
  Marker fetch(int unit, Form form, std::byte* to, Stream& stream);
  std::byte* staging();
  void drop_values(int unit);
  void mark_used(int unit, const std::vector<int64_t>& unused);
  void share_sums(Stream& stream);
  bool is_lent() const { return lender_.lend != nullptr; }

  const Group group_;
  const ShardLayout layout_;
  const Allocator allocator_;
  const ht_lender lender_;
  const std::shared_ptr<Agenda> agenda_;
  const uint64_t key_;

  std::optional<LocalValues> values_;
  std::vector<Unit> units_;
  std::vector<uint8_t> is_used_;  // by parameter
  BufferPool value_pool_, gradient_pool_;
  std::set<std::byte*> written_buffers_;  // of the latter
  Allocator::Buffer staging_;             // for a part that is packed only for other ranks
  std::byte* destination_ = nullptr;      // of this rank's request
  ShardedNorm norm_;

  Marker last_gather_, last_reduction_;
  Stream transfers_;  // last, so that it drains before the memory goes
};

}  // namespace ht

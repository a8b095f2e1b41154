// An owner of shards, which converts to their handle and shows their arrays as tensors.
#pragma once

#include <vector>

#include "tests/comm/ranks.hpp"
#include "tests/support/tensor.hpp"

namespace ht::test {

using Parameters = std::vector<ht_parameter_desc>;

// A flat tensor over memory that someone else owns.
class Borrowed {
 public:
  Borrowed(void* data, ht_dtype dtype, int64_t elements, ht_device device = test_device)
      : elements_(elements), view_{data, device, 1, dtype, &elements_} {}
  Borrowed(const Borrowed& other)
      : Borrowed(other.view_.data, other.view_.dtype, other.elements_, other.view_.device) {}

  operator const ht_tensor*() const { return &view_; }
  const ht_tensor& view() const { return view_; }
  // Queues a copy.
  Tensor snapshot(ht_stream* stream) const;

 private:
  int64_t elements_;
  ht_tensor view_;
};

struct Owned {
  int64_t first, count;
};

class Shards {
 public:
  // Fills in the description's parameters, and AdamW's two states if it has none.
  Shards(const Rank& rank, Parameters parameters, ht_shards_desc desc = {});

  operator ht_shards*() const { return handle_.get(); }

  Owned range(int parameter, int rank) const;
  Borrowed local(int parameter, ht_shard_array array = HT_SHARD_VALUE) const;
  Borrowed whole(int parameter, ht_shard_array array = HT_SHARD_VALUE) const;

  // Queue copies between this rank's range and the same range of a whole tensor.
  void load(int parameter, const Tensor& values) const;
  void store(int parameter, ht_shard_array array, const Tensor& result) const;

  // Queues a whole use of a unit that holds the parameter of the same number alone.
  void copy_unit(int unit, const Tensor& result, ht_stream* stream) const;
  void add_gradient(int unit, float value, int contributors) const;

 private:
  ht_dtype dtype_of(int parameter, ht_shard_array array) const;
  Tensor own_part(int parameter, const Tensor& whole) const;

  const Rank& rank_;
  Parameters parameters_;
  std::shared_ptr<ht_shards> handle_;
};

using AgendaHandle = std::unique_ptr<ht_agenda, decltype(&ht_agenda_destroy)>;
AgendaHandle make_agenda(const Rank& rank);

inline constexpr ht_shard_strategy kStrategies[] = {HT_STRATEGY_ALL, HT_STRATEGY_GRADIENTS,
                                                    HT_STRATEGY_NOTHING};

// Units of one fp32 parameter each, long enough for each of 4 ranks to own some.
inline constexpr int64_t kUnitElements = 4 * 4096;
Parameters plain_units(int count);

}  // namespace ht::test

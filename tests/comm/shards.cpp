#include "tests/comm/shards.hpp"

namespace ht::test {

Shards::Shards(const Rank& rank, Parameters parameters, const ht_allocator* allocator)
    : rank_(rank), parameters_(std::move(parameters)) {
  const auto desc =
      sized<ht_shards_desc>({.parameter_count = static_cast<int32_t>(parameters_.size()),
                             .parameters = parameters_.data(),
                             .states = 2,
                             .allocator = allocator});
  ht_shards* shards = nullptr;
  check(ht_shards_create(&desc, rank, rank.stream, &shards));
  handle_.reset(shards, [](ht_shards* handle) { EXPECT_EQ(ht_shards_destroy(handle), HT_OK); });
}

Owned Shards::range(int parameter, int rank) const {
  Owned owned{};
  check(ht_shards_range(*this, parameter, rank, &owned.first, &owned.count));
  return owned;
}

ht_dtype Shards::dtype_of(int parameter, ht_shard_array array) const {
  return array == HT_SHARD_VALUE ? parameters_[parameter].dtype : ht_dtype{HT_FLOAT32};
}

Borrowed Shards::local(int parameter, ht_shard_array array) const {
  void* data = nullptr;
  check(ht_shards_local(*this, parameter, array, &data));
  return {data, dtype_of(parameter, array), range(parameter, rank_.index).count};
}

Borrowed Shards::whole(int parameter, ht_shard_array array) const {
  void* data = nullptr;
  check(ht_shards_whole(*this, parameter, array, &data));
  return {data, dtype_of(parameter, array), parameters_[parameter].elements};
}

Tensor Shards::own_part(int parameter, const Tensor& whole) const {
  const Owned owned = range(parameter, rank_.index);
  return whole.sliced(0, owned.first, owned.count);
}

void Shards::load(int parameter, const Tensor& values) const {
  check(ht_copy(own_part(parameter, values), local(parameter), rank_.stream));
}

void Shards::store(int parameter, ht_shard_array array, const Tensor& result) const {
  check(ht_copy(local(parameter, array), own_part(parameter, result), rank_.stream));
}

void Shards::copy_unit(int unit, const Tensor& result, ht_stream* stream) const {
  check(ht_shards_acquire(*this, unit, stream));
  check(ht_copy(whole(unit), result, stream));
  check(ht_shards_release(*this, unit, stream));
}

void Shards::add_gradient(int unit, float value, int contributors) const {
  check(ht_shards_begin_gradients(*this, unit, rank_.stream));
  check(ht_fill(value, whole(unit, HT_SHARD_GRADIENT), rank_.stream));
  check(ht_shards_reduce_gradients(*this, unit, contributors, rank_.stream));
}

Parameters plain_units(int count) {
  Parameters parameters;
  for (int unit = 0; unit < count; ++unit) parameters.push_back({kUnitElements, HT_FLOAT32, unit});
  return parameters;
}

}  // namespace ht::test

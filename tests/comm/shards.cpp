#include "tests/comm/shards.hpp"

namespace ht::test {

Tensor Borrowed::snapshot(ht_stream* stream) const {
  Tensor copy(view_.dtype, {elements_});
  check(ht_copy(*this, copy, stream));
  return copy;
}

Shards::Shards(const Rank& rank, Parameters parameters, ht_shards_desc desc)
    : rank_(rank), parameters_(std::move(parameters)) {
  desc = sized(desc);
  desc.parameter_count = static_cast<int32_t>(parameters_.size());
  desc.parameters = parameters_.data();
  if (desc.states == 0) desc.states = 2;
  ht_shards* shards = nullptr;
  check(ht_shards_create(rank, &desc, rank.stream, &shards));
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
  ht_device device = test_device;
  if (parameters_[parameter].offloaded != 0 && device.type == HT_DEVICE_CUDA)
    device.type = HT_DEVICE_CUDA_HOST;
  return {data, dtype_of(parameter, array), range(parameter, rank_.index).count, device};
}

Borrowed Shards::whole(int parameter, ht_shard_array array) const {
  void* data = nullptr;
  check(ht_shards_whole(*this, parameter, array, &data));
  const ht_parameter_desc& desc = parameters_[parameter];
  const bool is_converted = array == HT_SHARD_VALUE && desc.compute_dtype != 0;
  return {data, is_converted ? desc.compute_dtype : dtype_of(parameter, array), desc.elements};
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

AgendaHandle make_agenda(const Rank& rank) {
  ht_agenda* agenda = nullptr;
  check(ht_agenda_create(rank, &agenda));
  return {agenda, ht_agenda_destroy};
}

Parameters plain_units(int count) {
  Parameters parameters;
  for (int unit = 0; unit < count; ++unit) parameters.push_back({kUnitElements, HT_FLOAT32, unit});
  return parameters;
}

}  // namespace ht::test

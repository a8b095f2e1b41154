#include "train/model/parameters.hpp"

#include <algorithm>
#include <cmath>

namespace train {
namespace {

Tensor as_in_files(const Tensor& tensor) {
  return tensor.shape().size() == 4 ? tensor.channels_first() : tensor;
}

Tensor starting_values(Device& device, const ParameterSpec& spec, ParameterId id, uint64_t seed) {
  using Start = ParameterSpec::Start;
  const Shape shape{1, element_count(spec.shape)};
  if (spec.start == Start::zeros || spec.start == Start::ones)
    return device.filled(shape, spec.start == Start::ones ? 1 : 0);
  ht_random_desc desc{.seed = seed};
  if (spec.start == Start::uniform) {
    const double bound = 1 / std::sqrt(spec.fan_in);
    desc.distribution = HT_RANDOM_UNIFORM;
    desc.scale = static_cast<float>(2 * bound);
    desc.offset = -bound;
  }
  return device.random(shape, device.upload(std::vector<int64_t>{id}), desc, Purpose::weights);
}

}  // namespace

Parameters::Parameters(Device& device, const ParameterList& list, Use use, ht_dtype dtype,
                       ht_shard_strategy strategy)
    : device_(device),
      list_(list),
      dtype_(dtype),
      has_masters_(use != Use::sampling && dtype != HT_FLOAT32),
      has_average_(use == Use::training_with_average) {
  descs_.reserve(list.size());
  for (ParameterId id = 0; id < list.size(); ++id)
    descs_.push_back({element_count(list[id].shape), dtype_of(id, HT_SHARD_VALUE), list[id].unit,
                      use == Use::sampling ? 1 : 0});
  const ht_shards_desc desc = describe(strategy);
  if (!device.is_dry()) check(ht_shards_create(device.group(), &desc, device.stream(), &shards_));
}

ht_shards_desc Parameters::describe(ht_shard_strategy strategy) const {
  return sized(ht_shards_desc{.parameter_count = list_.size(),
                              .parameters = descs_.data(),
                              .states = 2 + (has_masters_ ? 1 : 0) + (has_average_ ? 1 : 0),
                              .strategy = strategy});
}

std::optional<ht_shard_array> Parameters::average() const {
  if (!has_average_) return std::nullopt;
  return has_masters_ ? kMasterWeights + 1 : kSecondMoment + 1;
}

ht_shards_needs Parameters::measure(ht_shard_strategy strategy, int ranks) const {
  const ht_shards_desc desc = describe(strategy);
  auto needs = sized(ht_shards_needs{});
  check(ht_shards_measure(&desc, ranks, &needs));
  return needs;
}

Parameters::~Parameters() {
  ht_stream_sync(device_.stream());
  ht_shards_destroy(shards_);
}

Tensor Parameters::whole(ParameterId id, ht_shard_array array) const {
  void* data = nullptr;
  if (device_.is_dry())
    data = imaginary_memory(descs_[id].elements * sizeof(float));
  else
    check(ht_shards_whole(shards_, id, array, &data));
  return {data, device_.id(), dtype_of(id, array), list_[id].shape};
}

ht_dtype Parameters::dtype_of(ParameterId id, ht_shard_array array) const {
  return array == HT_SHARD_VALUE && list_[id].shape.size() > 1 ? dtype_ : ht_dtype{HT_FLOAT32};
}

Span Parameters::owned(ParameterId id, int rank) const {
  Span span;
  check(ht_shards_range(shards_, id, rank, &span.first, &span.count));
  return span;
}

Tensor Parameters::local(ParameterId id, ht_shard_array array) const {
  void* data = nullptr;
  check(ht_shards_local(shards_, id, array, &data));
  return {data, device_.id(), dtype_of(id, array), {owned(id, device_.rank()).count}};
}

void Parameters::keep_flat(ParameterId id, ht_shard_array array, const Tensor& channels_last) {
  const Tensor own = channels_last.reshape({-1}).slice(0, owned(id, device_.rank()));
  device_.copy(own, local(id, array));
  if (array == HT_SHARD_VALUE && has_masters_) device_.copy(own, local(id, kMasterWeights));
}

void Parameters::initialise(uint64_t seed) {
  for (ParameterId id = 0; id < list_.size(); ++id)
    keep_flat(id, HT_SHARD_VALUE, starting_values(device_, list_[id], id, seed));
}

void Parameters::copy_array(ht_shard_array from, ht_shard_array to) {
  if (to == HT_SHARD_VALUE) device_.call(ht_shards_expire, shards_);
  for (ParameterId id = 0; id < list_.size(); ++id) device_.copy(local(id, from), local(id, to));
}

std::vector<float> Parameters::gather(ParameterId id, ht_shard_array array) const {
  if (array == HT_SHARD_VALUE) array = exact_weights();
  std::vector<int64_t> counts(device_.ranks());
  for (int rank = 0; rank < device_.ranks(); ++rank) counts[rank] = owned(id, rank).count;
  if (std::ranges::min(counts) == descs_[id].elements)
    return device_.download(as_in_files(local(id, array).reshape(list_[id].shape)));
  const Tensor all = device_.empty(list_[id].shape);
  check(ht_all_gather(device_.group(), local(id, array).get(), all.get(), counts.data(),
                      device_.stream()));
  return device_.download(as_in_files(all));
}

void Parameters::keep_own_part(ParameterId id, ht_shard_array array, const Tensor& in_file_layout) {
  const Tensor all = device_.empty(list_[id].shape);
  device_.copy(in_file_layout, as_in_files(all));
  keep_flat(id, array, all);
}

}  // namespace train

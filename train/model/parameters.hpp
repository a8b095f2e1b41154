// A model's parameters, sharded over the ranks.
#pragma once

#include <optional>

#include "train/device/device.hpp"
#include "train/model/parameter_list.hpp"

namespace train {

constexpr ht_shard_array kFirstMoment = HT_SHARD_STATE;
constexpr ht_shard_array kSecondMoment = HT_SHARD_STATE + 1;
constexpr ht_shard_array kMasterWeights = HT_SHARD_STATE + 2;  // only in half precision

class Parameters {
 public:
  enum class Use { training, training_with_average, sampling };

  // `dtype` is that of matrices, filters and activations. Biases and norms' weights stay in fp32.
  Parameters(Device& device, const ParameterList& list, Use use, ht_dtype dtype = HT_FLOAT32,
             ht_shard_strategy strategy = HT_STRATEGY_ALL);
  ~Parameters();
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;

  Device& device() const { return device_; }
  const ParameterList& list() const { return list_; }
  ht_shards* shards() const { return shards_; }
  ht_dtype dtype() const { return dtype_; }
  bool has_masters() const { return has_masters_; }
  // Where the weights' moving average is, if there is one.
  std::optional<ht_shard_array> average() const;
  ht_shards_needs measure(ht_shard_strategy strategy, int ranks) const;

  // Whole, while the parameter's unit is acquired or has begun its gradients.
  Tensor value(ParameterId id) const { return whole(id, HT_SHARD_VALUE); }
  Tensor gradient(ParameterId id) const { return whole(id, HT_SHARD_GRADIENT); }
  // This rank's part, flat.
  Tensor local(ParameterId id, ht_shard_array array) const;

  void initialise(uint64_t seed);
  void copy_array(ht_shard_array from, ht_shard_array to);
  // The array that has the weights in fp32.
  ht_shard_array exact_weights() const { return has_masters_ ? kMasterWeights : HT_SHARD_VALUE; }
  // Both use the layout of files, and take a value to mean its master too. gather is collective.
  std::vector<float> gather(ParameterId id, ht_shard_array array) const;
  void keep_own_part(ParameterId id, ht_shard_array array, const Tensor& in_file_layout);

 private:
  ht_shards_desc describe(ht_shard_strategy strategy) const;
  Tensor whole(ParameterId id, ht_shard_array array) const;
  ht_dtype dtype_of(ParameterId id, ht_shard_array array) const;
  Span owned(ParameterId id, int rank) const;
  void keep_flat(ParameterId id, ht_shard_array array, const Tensor& channels_last);

  Device& device_;
  const ParameterList& list_;
  ht_dtype dtype_;
  bool has_masters_, has_average_;
  std::vector<ht_parameter_desc> descs_;
  ht_shards* shards_ = nullptr;  // null on a dry device
};

}  // namespace train

#include "train/run/optimizer.hpp"

namespace train {

Optimizer::Optimizer(const Parameters& parameters, const TrainConfig& config)
    : parameters_(parameters), config_(config) {
  shards_.reserve(6 * static_cast<size_t>(parameters.list().size()));
  for (ParameterId id = 0; id < parameters.list().size(); ++id) {
    const auto shard = [&](ht_shard_array array) {
      return *shards_.emplace_back(parameters.local(id, array)).get();
    };
    if (parameters.local(id, HT_SHARD_VALUE).elements() == 0) continue;
    tensors_.push_back({shard(parameters.exact_weights()), shard(HT_SHARD_GRADIENT),
                        shard(kFirstMoment), shard(kSecondMoment)});
    if (parameters.has_masters()) tensors_.back().copy = shard(HT_SHARD_VALUE);
    if (const auto average = parameters.average()) tensors_.back().average = shard(*average);
  }
}

Tensor Optimizer::update(const Progress& progress) const {
  Device& device = parameters_.device();
  const Phase phase(device, "optimizer");
  const Tensor scale =
      device.scalar(1 / (static_cast<double>(config_.batch) * progress.loss_scale.value));
  const Tensor rate = device.scalar(config_.rate_at(progress.step + 1));
  const Tensor count = device.upload(std::vector{progress.updates + 1});
  const Tensor decay = parameters_.average()
                           ? device.scalar(config_.average_decay_at(progress.updates + 1))
                           : Tensor();
  Tensor norm = device.empty({1});
  device.wait_in(ht_shards_finish_gradients, parameters_.shards(), nullptr);
  device.call(ht_shards_gradient_norm, parameters_.shards(), scale.get(), norm.get());
  device.call(ht_shards_expire, parameters_.shards());
  const auto args = sized(ht_adamw_args{.count = static_cast<int32_t>(tensors_.size()),
                                        .tensors = tensors_.data(),
                                        .rate = rate.get(),
                                        .step = count.get(),
                                        .gradient_scale = scale.get(),
                                        .gradient_norm = norm.get(),
                                        .beta1 = config_.beta1,
                                        .beta2 = config_.beta2,
                                        .weight_decay = config_.weight_decay,
                                        .max_norm = config_.max_grad_norm,
                                        .average_decay = decay.get()});
  check(ht_adamw_step(&args, device.stream()));
  return norm;
}

}  // namespace train

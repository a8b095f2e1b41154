#include "train/vae/coder.hpp"

namespace train {

Coder::Coder(VaeFolder& vae, Device& device, Options options)
    : vae_(vae), device_(device), options_(options), weights_(vae.weights_on(device, uploaded_)) {}

const ht_vae_plan& Coder::plan_for(const Shape& input) {
  if (plan_ && input == planned_) return *plan_;
  const Tensor x(nullptr, kHost, HT_FLOAT32, input);
  const auto desc = sized(ht_vae_plan_desc{.encodes = options_.encodes ? 1 : 0,
                                           .input = x.get(),
                                           .dtype = options_.dtype,
                                           .memory_bytes = options_.memory});
  ht_vae_plan* plan = nullptr;
  if (ht_vae_plan_create(vae_.get(), &desc, device_.stream(), &plan) != HT_OK) fail(last_reason());
  plan_.reset(plan);
  planned_ = input;
  return *plan_;
}

Shape Coder::output_shape(const Shape& input) {
  auto info = sized(ht_vae_plan_info{});
  check(ht_vae_plan_describe(&plan_for(input), &info));
  return {info.output_shape, info.output_shape + info.output_rank};
}

Batch Coder::run(const Batch& input) {
  Batch output{output_shape(input.shape)};
  output.values.resize(element_count(output.shape));
  // The library only reads it.
  const Tensor x(const_cast<float*>(input.values.data()), kHost, HT_FLOAT32, input.shape);
  const Tensor y(output.values.data(), kHost, HT_FLOAT32, output.shape);
  const auto args = sized(ht_vae_args{.weights = weights_.data(), .x = x.get(), .y = y.get()});
  if (ht_vae_forward(plan_.get(), &args, device_.stream(), nullptr) != HT_OK) fail(last_reason());
  return output;
}

Batch decode_together(Coder& decoder, Device& device, Batch latents, double scaling_factor) {
  for (float& value : latents.values) value /= static_cast<float>(scaling_factor);
  Shape one = latents.shape;
  one[0] = 1;
  Batch pictures{decoder.output_shape(one)};
  Shape each_round = pictures.shape;
  pictures.shape[0] = latents.shape[0];
  for (int64_t first = 0; first < latents.shape[0]; first += device.ranks()) {
    each_round[0] = std::min<int64_t>(device.ranks(), latents.shape[0] - first);
    const Tensor all = device.filled(each_round, 0);
    if (device.rank() < each_round[0]) {
      const std::span<const float> own = latents.sample(first + device.rank());
      const Batch picture = decoder.run({one, {own.begin(), own.end()}});
      device.copy(device.upload(picture.values, picture.shape), all.slice(0, {device.rank(), 1}));
    }
    device.sum_over_ranks(all);
    std::ranges::copy(device.download(all), std::back_inserter(pictures.values));
  }
  return pictures;
}

}  // namespace train

#include "tests/vae/models.hpp"

#include <cmath>
#include <cstring>

#include "tests/support/random.hpp"

namespace ht::test {
namespace {

ht_vae* create(Kind kind) {
  static const ht_vae_config kWidths[] = {{nullptr, "16"}, {nullptr, "16"}},
                             kOnes[] = {{nullptr, "1"}, {nullptr, "1"}},
                             kTypes[] = {{nullptr, "ResBlock"}, {nullptr, "EfficientViTBlock"}},
                             kThree[] = {{nullptr, "3"}},
                             kScales[] = {{nullptr, nullptr, kThree, 0},
                                          {nullptr, nullptr, kThree, 1}},
                             kFactors[] = {{nullptr, "1"}, {nullptr, "2"}},
                             kTrue[] = {{nullptr, "true"}};
  const std::vector<ht_vae_config> keys[] = {{{"_class_name", "AutoencoderKL"},
                                              {"block_out_channels", nullptr, kWidths, 2},
                                              {"norm_num_groups", "4"}},
                                             {{"_class_name", "AutoencoderDC"},
                                              {"latent_channels", "4"},
                                              {"attention_head_dim", "8"},
                                              {"encoder_block_types", nullptr, kTypes, 2},
                                              {"decoder_block_types", nullptr, kTypes, 2},
                                              {"encoder_block_out_channels", nullptr, kWidths, 2},
                                              {"decoder_block_out_channels", nullptr, kWidths, 2},
                                              {"encoder_layers_per_block", nullptr, kOnes, 2},
                                              {"decoder_layers_per_block", nullptr, kOnes, 2},
                                              {"encoder_qkv_multiscales", nullptr, kScales, 2},
                                              {"decoder_qkv_multiscales", nullptr, kScales, 2}},
                                             {{"_class_name", "AutoencoderKLWan"},
                                              {"base_dim", "8"},
                                              {"z_dim", "4"},
                                              {"num_res_blocks", "1"},
                                              {"dim_mult", nullptr, kFactors, 2},
                                              {"temperal_downsample", nullptr, kTrue, 1}}};
  const std::vector<ht_vae_config>& chosen = keys[static_cast<int>(kind)];
  const ht_vae_config config{.items = chosen.data(), .count = std::ssize(chosen)};
  ht_vae* vae = nullptr;
  check(ht_vae_create(&config, &vae));
  return vae;
}

std::vector<ht_tensor> views_of(const std::vector<Tensor>& tensors) {
  std::vector<ht_tensor> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors)
    views.push_back(tensor != nullptr ? tensor.view() : ht_tensor{});
  return views;
}

}  // namespace

void* PeakAllocator::allocate(void* context, ht_device device, size_t bytes) {
  auto& self = *static_cast<PeakAllocator*>(context);
  if (self.refuses) return nullptr;
  if (device.type == HT_DEVICE_CUDA_HOST) {
    void* pinned = nullptr;
    check(ht_allocate(device, bytes, &pinned));
    return pinned;
  }
  auto buffer = std::make_unique<Buffer>(static_cast<int64_t>(bytes), 0);
  void* data = buffer->data();
  self.live_[data] = std::move(buffer);
  int64_t total = 0;
  for (const auto& [address, each] : self.live_) total += each->bytes();
  self.peak = std::max(self.peak, total);
  return data;
}

void PeakAllocator::free(void* context, ht_device device, void* data) {
  if (device.type == HT_DEVICE_CUDA_HOST) return check(ht_free(device, data));
  EXPECT_EQ(static_cast<PeakAllocator*>(context)->live_.erase(data), 1U);
}

Vae::Vae(Kind kind, bool encodes, Latents size, ht_dtype dtype, bool trains)
    : handle(create(kind), ht_vae_destroy), encodes_(encodes), trains_(trains), dtype_(dtype) {
  auto info = sized(ht_vae_info{});
  check(ht_vae_describe(handle.get(), &info));
  Random random(1);
  const int64_t scale = encodes ? info.scale : 1, time_scale = encodes ? info.time_scale : 1;
  Shape shape{size.samples, encodes ? info.input_channels : info.latent_channels, size.rows * scale,
              size.columns * scale};
  if (info.is_video != 0) shape.insert(shape.begin() + 2, 1 + (size.frames - 1) * time_scale);
  x = Tensor(random.normal(shape, HT_FLOAT32));

  weights.resize(info.weight_count);
  for (int32_t index = 0; index < info.weight_count; ++index) {
    auto weight = sized(ht_vae_weight_info{});
    check(ht_vae_weight_describe(handle.get(), index, &weight));
    if ((weight.encodes != 0) != encodes) continue;
    const Shape dims(weight.shape, weight.shape + weight.rank);
    const int64_t inputs = count_elements(dims) / dims[0];
    const bool is_gain = inputs == 1 && std::strstr(weight.name, "bias") == nullptr;
    weights[index] = Tensor(
        random.normal(dims, dtype, inputs == 1 ? 0.1 : 0.6 / std::sqrt(inputs), is_gain ? 1 : 0));
  }
  weight_views_ = views_of(weights);
}

ht_status Vae::try_to_plan(ht_vae_plan_desc desc, ht_stream* stream, Plan& plan) const {
  const std::vector<uint8_t> trained(weights.size(), trains_ ? 1 : 0);
  desc = sized(desc);
  desc.encodes = encodes_ ? 1 : 0;
  desc.input = x;
  desc.dtype = dtype_;
  desc.input_gradient = trains_ ? 1 : 0;
  desc.weight_gradients = trained.data();
  ht_vae_plan* made = nullptr;
  const ht_status status = ht_vae_plan_create(handle.get(), &desc, stream, &made);
  if (status == HT_OK) plan.reset(made, ht_vae_plan_destroy);
  return status;
}

Vae::Plan Vae::plan(const ht_vae_plan_desc& desc, ht_stream* stream) const {
  Plan made;
  check(try_to_plan(desc, stream, made));
  return made;
}

int64_t Vae::least_memory(ht_vae_plan_desc desc, ht_stream* stream) const {
  desc.memory_bytes = 1;
  Plan none;
  EXPECT_TRUE(failed_with(HT_OUT_OF_MEMORY, try_to_plan(desc, stream, none),
                          {"limit is 1 bytes", "needs "}));
  const std::string message = ht_last_error();
  return std::stoll(message.substr(message.find("needs ") + 6));
}

ht_vae_args Vae::args(const Plan& plan) {
  const ht_vae_plan_info info = describe(plan);
  y = Tensor(HT_FLOAT32, Shape(info.output_shape, info.output_shape + info.output_rank));
  if (trains_) {
    dy = Tensor(Random(2).normal(y.shape(), HT_FLOAT32));
    dx = Tensor(HT_FLOAT32, x.shape());
    gradients.clear();
    for (const Tensor& weight : weights)
      gradients.push_back(weight != nullptr ? Tensor(HT_FLOAT32, weight.shape()) : Tensor());
    gradient_views_ = views_of(gradients);
  }
  return sized(ht_vae_args{.weights = weight_views_.data(),
                           .x = x,
                           .y = y,
                           .dy = dy,
                           .dx = dx,
                           .gradients = gradient_views_.data(),
                           .scratch_file = fileno(file_.get())});
}

Results Vae::results() const {
  if (!trains_) return {{"y", y.read()}};
  std::vector<double> all;
  for (const Tensor& gradient : gradients) {
    const Array values = gradient.read();
    all.insert(all.end(), values.values.begin(), values.values.end());
  }
  Results found{{"y", y.read()}, {"dx", dx.read()}, {"gradients", Array({std::ssize(all)}, all)}};
  for (const char* name : {"dx", "gradients"}) found[name].dtype = dtype_;
  return found;
}

Results Vae::run(const Plan& plan, ht_stream* stream, bool keeps_tape) {
  const ht_vae_args given = args(plan);
  ht_vae_tape* tape = nullptr;
  check(ht_vae_forward(plan.get(), &given, stream, keeps_tape ? &tape : nullptr));
  const std::shared_ptr<ht_vae_tape> owner(tape, ht_vae_tape_destroy);
  if (trains_) check(ht_vae_backward(plan.get(), &given, tape, stream));
  return results();
}

ht_vae_plan_info describe(const Vae::Plan& plan) {
  auto info = sized(ht_vae_plan_info{});
  check(ht_vae_plan_describe(plan.get(), &info));
  return info;
}

void expect_alike(const Results& found, const Results& wanted) {
  constexpr double kRoundings = 8;  // along the way through a model
  for (const auto& [name, values] : wanted)
    EXPECT_TRUE(name == "y"
                    ? has_same_bits(found.at(name), values)
                    : is_close(found.at(name), values, 2 * tolerance(values.dtype, kRoundings)))
        << name;
}

}  // namespace ht::test

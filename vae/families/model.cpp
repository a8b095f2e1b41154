#include "vae/families/model.hpp"

#include "runtime/error.hpp"
#include "vae/layers/ends.hpp"

namespace ht::vae {
namespace {

constexpr int64_t kLongestSide = 65536, kMostFrames = 65536, kMostSamples = 65536;

std::unique_ptr<Family> read_family(const ht_vae_config& object) {
  Config config(object);
  const std::string kind =
      config.choice("_class_name", nullptr, {"AutoencoderKL", "AutoencoderDC", "AutoencoderKLWan"});
  auto family = (kind == "AutoencoderKL"   ? read_kl
                 : kind == "AutoencoderDC" ? read_dc
                                           : read_wan)(config);
  // A pipeline applies these itself.
  config.ignore({"scaling_factor", "shift_factor", "latents_mean", "latents_std"});
  config.refuse_unknown_keys();
  return family;
}

std::string nearest(int64_t size, int64_t step, int64_t offset) {
  const int64_t below = (size - offset) / step * step + offset;
  return below > 0 ? concat("pad it to ", below + step, " or crop it to ", below)
                   : concat("pad it to ", below + step);
}

}  // namespace

Model::Model(const ht_vae_config& config) : family_(read_family(config)) {
  // The weights are whatever the layers ask for, at any size.
  Builder encoder(weights_, true), decoder(weights_, false);
  const Extent pixels{1, info().scale, info().scale, info().input_channels, DType::f32};
  family_->encode(encoder, take_from(encoder, &Bindings::x, pixels, Role::inlined));
  family_->decode(decoder, take_from(decoder, &Bindings::x,
                                     {1, 1, 1, info().latent_channels, DType::f32}, Role::inlined));
  family_->info.weight_count = static_cast<int32_t>(weights().size());
}

ht_vae_weight_info Model::describe_weight(Weight weight) const {
  require_range("index", weight, 0, info().weight_count - 1);
  const WeightSpec& spec = weights()[weight];
  ht_vae_weight_info described{.encodes = spec.encodes ? 1 : 0,
                               .name = spec.name.c_str(),
                               .rank = static_cast<int32_t>(spec.shape.size())};
  std::ranges::copy(spec.shape, described.shape);
  return described;
}

Weight Model::find_weight(const std::string& name) const {
  // Files from before diffusers 0.17 name their attention layers differently.
  constexpr std::pair<std::string_view, std::string_view> kRenamed[] = {
      {".query.", ".to_q."},
      {".key.", ".to_k."},
      {".value.", ".to_v."},
      {".proj_attn.", ".to_out.0."}};
  std::string current = name;
  for (const auto& [before, now] : kRenamed)
    if (const size_t at = current.find(before); at != std::string::npos)
      current.replace(at, before.size(), now);
  const Weight weight = weights_.find(current);
  if (weight == kNoWeight)
    refuse("the model has no weight named ", name.substr(0, 200),
           "; do the weights belong to this config?");
  return weight;
}

std::vector<int64_t> Model::shape_of(int64_t samples, const Extent& extent) const {
  std::vector shape{samples, extent.channels, extent.rows, extent.columns};
  if (info().is_video != 0) shape.insert(shape.begin() + 2, extent.frames);
  return shape;
}

Extent Model::read_input(const ht_tensor* input, bool encodes, DType dtype) const {
  if (input == nullptr) refuse("input is null, but it is required");
  require_range("input's rank", input->rank, 0, HT_MAX_RANK);
  if (input->rank > 0 && input->shape == nullptr) refuse("input's shape is null");
  const Shape shape(input->shape, input->rank);
  const char* what = encodes ? "the pixels are " : "the latents are ";
  const int64_t channels = encodes ? info().input_channels : info().latent_channels;
  if (input->rank != (info().is_video != 0 ? 5 : 4) || shape[1] != channels)
    refuse(what, shape, ", but the model takes ", layout(), " with C = ", channels);
  const Extent in{info().is_video != 0 ? shape[2] : 1, shape[input->rank - 2], shape.back(),
                  channels, dtype};
  const int64_t scale = info().scale, time_scale = info().time_scale;
  require_range("the batch size", shape[0], 1, kMostSamples);
  require_range("the input's frame count", in.frames, 1, kMostFrames / (encodes ? 1 : time_scale));
  for (const auto& [name, size] : {std::pair{"height", in.rows}, {"width", in.columns}}) {
    require_range(concat("the input's ", name), size, 1, kLongestSide / (encodes ? 1 : scale));
    if (encodes && size % scale != 0)
      refuse(what, shape, " (", layout(), "), but the ", name, " must be a multiple of ", scale,
             "; ", nearest(size, scale, 0));
  }
  if (encodes && (in.frames - 1) % time_scale != 0)
    refuse(what, shape, " (", layout(), "), but the frame count must be 1 more than a multiple of ",
           time_scale, "; ", nearest(in.frames, time_scale, 1));
  return in;
}

Pass Model::pass_for(const ht_vae_plan_desc& desc) const {
  const auto dtype = desc.dtype == 0 ? DType::f32 : static_cast<DType>(desc.dtype);
  if (!is_float(dtype))
    refuse("dtype is ", name_of(dtype) != nullptr ? name_of(dtype) : "unknown",
           ", but must be fp32, bf16 or fp16");
  Pass pass{.encodes = desc.encodes != 0, .gives_input_gradient = desc.input_gradient != 0};
  pass.input = read_input(desc.input, pass.encodes, dtype);
  pass.samples = desc.input->shape[0];
  for (const WeightSpec& spec : weights())
    pass.trained.push_back(desc.weight_gradients != nullptr && spec.encodes == pass.encodes &&
                           desc.weight_gradients[pass.trained.size()] != 0);

  WeightList weights = weights_;
  Builder b(weights, pass.encodes, pass.trained);
  watch(b, &Bindings::input_sums,
        take_from(b, &Bindings::x, pass.input.with_dtype(DType::f32), Role::inlined), Role::shared);
  const Value x = take_from(b, &Bindings::x, pass.input, Role::inlined);
  if (pass.gives_input_gradient) b.require_gradient(x);
  Value y = pass.encodes ? family_->encode(b, x) : family_->decode(b, x);
  watch(b, &Bindings::output_sums, y, Role::effect);  // before a clamp can hide an infinity
  if (!pass.encodes && family_->clamps_pixels) y = clamp(b, y, -1, 1);
  give_to(b, &Bindings::y, y);
  b.end_forward();
  pass.output = b.extent(y);
  pass.latent = pass.encodes ? pass.output : pass.input;

  if (b.wants_gradient(y)) {
    b.add_gradient(y, take_from(b, &Bindings::dy, pass.output, Role::tiled));
    b.run_backward();
    if (pass.gives_input_gradient) give_to(b, &Bindings::dx, b.take_gradient(x));
  }
  pass.graph = b.finish();
  return pass;
}

}  // namespace ht::vae

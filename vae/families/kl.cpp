// AutoencoderKL: the VAE of Stable Diffusion, SDXL and Flux.
#include "runtime/error.hpp"
#include "vae/families/family.hpp"

namespace ht::vae {
namespace {

class Kl : public Family {
 public:
  explicit Kl(Config& config)
      : widths_(config.integers("block_out_channels", {64}, 1, Config::kMostChannels)),
        layers_(config.integer("layers_per_block", 1, 1, Config::kMostLayers)),
        groups_(config.integer("norm_num_groups", 32, 1, Config::kMostChannels)),
        attends_(config.flag("mid_block_add_attention", true)),
        mixes_moments_(config.flag("use_quant_conv", true)),
        mixes_latents_(config.flag("use_post_quant_conv", true)) {
    Config::require_length("block_out_channels", widths_.size(), 1, Config::kMostLevels);
    for (const int64_t width : widths_)
      Config::require_multiple("one of block_out_channels", width, "norm_num_groups", groups_);
    config.choices("down_block_types", "DownEncoderBlock2D", widths_.size(),
                   {"DownEncoderBlock2D"});
    config.choices("up_block_types", "UpDecoderBlock2D", widths_.size(), {"UpDecoderBlock2D"});
    config.choice("act_fn", "silu", {"silu", "swish"});
    config.ignore({"sample_size", "force_upcast"});
    info.input_channels = config.integer("in_channels", 3, 1, Config::kMostChannels);
    info.output_channels = config.integer("out_channels", 3, 1, Config::kMostChannels);
    info.latent_channels = config.integer("latent_channels", 4, 1, Config::kMostChannels);
    info.scale = int64_t{1} << (widths_.size() - 1);
  }

  Value encode(Builder& b, Value x) const override {
    x = conv(b, x, {"encoder.conv_in", widths_.front()});
    for (size_t level = 0; level < widths_.size(); ++level) {
      const std::string name = concat("encoder.down_blocks.", level);
      for (int64_t layer = 0; layer < layers_; ++layer)
        x = resnet(b, x, concat(name, ".resnets.", layer), widths_[level]);
      if (level + 1 < widths_.size())
        x = conv(b, x, {name + ".downsamplers.0.conv", widths_[level], 3, 2, true});
    }
    x = norm(b, middle(b, x, "encoder.mid_block"), "encoder.conv_norm_out");
    x = conv(b, x, {"encoder.conv_out", 2 * info.latent_channels});
    return mixes_moments_ ? conv(b, x, {"quant_conv", 2 * info.latent_channels, 1}) : x;
  }

  Value decode(Builder& b, Value x) const override {
    if (mixes_latents_) x = conv(b, x, {"post_quant_conv", info.latent_channels, 1});
    x = middle(b, conv(b, x, {"decoder.conv_in", widths_.back()}), "decoder.mid_block");
    for (size_t level = 0; level < widths_.size(); ++level) {
      const std::string name = concat("decoder.up_blocks.", level);
      const int64_t width = widths_[widths_.size() - 1 - level];
      for (int64_t layer = 0; layer <= layers_; ++layer)
        x = resnet(b, x, concat(name, ".resnets.", layer), width);
      if (level + 1 < widths_.size())
        x = conv(b, x, {.name = name + ".upsamplers.0.conv", .filters = width, .enlarges = true});
    }
    return conv(b, norm(b, x, "decoder.conv_norm_out"), {"decoder.conv_out", info.output_channels});
  }

 private:
  Value norm(Builder& b, Value x, const std::string& name,
             ht_activation activation = HT_ACTIVATION_SILU) const {
    return group_norm(b, x, name, groups_, 1e-6F, activation);
  }

  Value resnet(Builder& b, Value x, const std::string& name, int64_t width) const {
    Value h = conv(b, norm(b, x, name + ".norm1"), {name + ".conv1", width});
    h = norm(b, h, name + ".norm2");
    if (b.extent(x).channels != width) x = conv(b, x, {name + ".conv_shortcut", width, 1});
    return conv(b, h, {.name = name + ".conv2", .filters = width, .residual = x});
  }

  Value attend(Builder& b, Value x, const std::string& name) const {
    const auto linear = [&](Value input, const char* part, Value residual = kNoValue) {
      return conv(b, input,
                  {.name = name + part,
                   .filters = widths_.back(),
                   .side = 1,
                   .weight_rank = 2,
                   .residual = residual});
    };
    const Value normal = norm(b, x, name + ".group_norm", HT_ACTIVATION_NONE);
    const Value q = linear(normal, ".to_q"), k = linear(normal, ".to_k"),
                v = linear(normal, ".to_v");
    return linear(attention(b, q, k, v), ".to_out.0", x);
  }

  Value middle(Builder& b, Value x, const std::string& name) const {
    x = resnet(b, x, name + ".resnets.0", widths_.back());
    if (attends_) x = attend(b, x, name + ".attentions.0");
    return resnet(b, x, name + ".resnets.1", widths_.back());
  }

  Config::Integers widths_;
  int64_t layers_, groups_;
  bool attends_, mixes_moments_, mixes_latents_;
};

}  // namespace

std::unique_ptr<Family> read_kl(Config& config) { return std::make_unique<Kl>(config); }

}  // namespace ht::vae

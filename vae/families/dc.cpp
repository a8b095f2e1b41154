// AutoencoderDC: Sana's deep-compression autoencoder.
#include <limits>

#include "runtime/error.hpp"
#include "vae/families/family.hpp"

namespace ht::vae {
namespace {

constexpr int64_t kWidestHead = 64, kWidestScale = 15, kExpansion = 4;
const Config::Names kActivations{"silu", "swish", "relu"};

struct Stage {
  int64_t width, layers;
  bool attends;
  Config::Integers scales;
  std::string activation = "silu";
};

std::vector<Stage> read_stages(Config& config, const std::string& half,
                               const Config::Integers& usual_layers, int64_t head_dim) {
  const std::string widths_key = half + "_block_out_channels",
                    layers_key = half + "_layers_per_block", scales_key = half + "_qkv_multiscales";
  const auto widths = config.integers(widths_key.c_str(), {128, 256, 512, 512, 1024, 1024}, 1,
                                      Config::kMostChannels);
  const size_t levels = widths.size();
  Config::require_length(widths_key.c_str(), levels, 1, Config::kMostLevels);
  const auto layers = config.integers(layers_key.c_str(), usual_layers, 0, Config::kMostLayers);
  const auto scales =
      config.lists(scales_key.c_str(), {{}, {}, {}, {5}, {5}, {5}}, 1, kWidestScale);
  const auto types = config.choices((half + "_block_types").c_str(), "ResBlock", levels,
                                    {"ResBlock", "EfficientViTBlock"});
  Config::require_length(layers_key.c_str(), layers.size(), levels, Config::kMostLevels);
  Config::require_length(scales_key.c_str(), scales.size(), levels, Config::kMostLevels);

  std::vector<Stage> stages;
  for (size_t level = 0; level < levels; ++level) {
    const Stage& stage = stages.emplace_back(
        Stage{widths[level], layers[level], types[level] != "ResBlock", scales[level]});
    if (stage.layers == 0 && (level + 1 < levels ? level > 0 : level == 0))
      fail(HT_UNSUPPORTED, "the config's ", layers_key, " has 0 at level ", level,
           ", which halotile does not implement; only the first and the last of several may be 0");
    if (!stage.attends) continue;
    if (stage.width < head_dim)
      refuse("the config's attention_head_dim is ", head_dim, ", but must not exceed the ",
             stage.width, " channels of a block that attends");
    Config::require_length(scales_key.c_str(), stage.scales.size(), 0, Config::kMostLevels);
    for (const int64_t side : stage.scales)
      if (side % 2 == 0)
        refuse("the config's ", scales_key, " has ", side, ", but needs odd sizes");
  }
  return stages;
}

Value norm(Builder& b, Value x, const std::string& name) {
  const int64_t width = b.extent(x).channels;
  const Weight weight = b.vector(name + ".weight", {width});
  return rms_norm(b, x, weight, b.vector(name + ".bias", {width}), 1e-5F);
}

Value activate(Builder& b, Value x, const std::string& activation) {
  return activation == "relu" ? clamp(b, x, 0, std::numeric_limits<float>::infinity()) : silu(b, x);
}

Value linear(Builder& b, Value x, const std::string& name, int64_t width) {
  return conv(b, x,
              {.name = name, .filters = width, .side = 1, .has_bias = false, .weight_rank = 2});
}

Value residual_block(Builder& b, Value x, const std::string& name, const Stage& stage) {
  Value h = activate(b, conv(b, x, {name + ".conv1", stage.width}), stage.activation);
  h = conv(b, h, {.name = name + ".conv2", .filters = stage.width, .has_bias = false});
  return sum(b, norm(b, h, name + ".norm"), x);
}

Value attend(Builder& b, Value x, const std::string& name, const Stage& stage, int64_t head_dim) {
  constexpr float kEps = 1e-15F;
  const int64_t heads = stage.width / head_dim, inner = heads * head_dim;
  const Value qkv =
      concatenate(b, {linear(b, x, name + ".to_q", inner), linear(b, x, name + ".to_k", inner),
                      linear(b, x, name + ".to_v", inner)});
  std::vector outputs{linear_attention(b, qkv, head_dim, kEps)};
  for (const int64_t side : stage.scales) {
    const std::string scale = concat(name, ".to_qkv_multiscale.", outputs.size() - 1);
    Value h = conv(b, qkv,
                   {.name = scale + ".proj_in",
                    .filters = 3 * inner,
                    .side = static_cast<int>(side),
                    .groups = 3 * inner,
                    .has_bias = false});
    h = conv(b, h,
             {.name = scale + ".proj_out",
              .filters = 3 * inner,
              .side = 1,
              .groups = 3 * heads,
              .has_bias = false});
    outputs.push_back(linear_attention(b, h, head_dim, kEps));
  }
  const Value h = linear(b, concatenate(b, outputs), name + ".to_out", stage.width);
  return sum(b, norm(b, h, name + ".norm_out"), x);
}

Value gated_block(Builder& b, Value x, const std::string& name, int64_t width) {
  const int64_t both = 2 * kExpansion * width;
  Value h = silu(b, conv(b, x, {name + ".conv_inverted", both, 1}));
  h = swiglu(b, conv(b, h, {.name = name + ".conv_depth", .filters = both, .groups = both}));
  h = conv(b, h, {.name = name + ".conv_point", .filters = width, .side = 1, .has_bias = false});
  return sum(b, norm(b, h, name + ".norm"), x);
}

// Two neighbouring channels of a pixel shuffle differ only in their column, so repeating or
// averaging them folds into the shuffle.
std::pair<Shuffle, int64_t> folded(int64_t run) {
  if (run % 4 == 0) return {kNearest, run / 4};
  if (run % 2 == 0) return {{2, 1, 0}, run / 2};
  return {kPixelShuffle, run};
}

class Dc : public Family {
 public:
  explicit Dc(Config& config)
      : head_dim_(config.integer("attention_head_dim", 32, 1, kWidestHead)),
        down_(read_stages(config, "encoder", {2, 2, 2, 3, 3, 3}, head_dim_)),
        up_(read_stages(config, "decoder", {3, 3, 3, 3, 3, 3}, head_dim_)),
        unshuffles_(config.choice("downsample_block_type", "pixel_unshuffle",
                                  {"pixel_unshuffle", "Conv", "conv"}) == "pixel_unshuffle"),
        shuffles_(config.choice("upsample_block_type", "pixel_shuffle",
                                {"pixel_shuffle", "interpolate"}) == "pixel_shuffle"),
        has_last_shortcut_(config.flag("encoder_out_shortcut", true)),
        has_first_shortcut_(config.flag("decoder_in_shortcut", true)),
        last_activation_(config.choice("decoder_conv_act_fn", "relu", kActivations)) {
    Config::require_length("decoder_block_out_channels", up_.size(), down_.size(), down_.size());
    config.choices("decoder_norm_types", "rms_norm", up_.size(), {"rms_norm"});
    const auto activations = config.choices("decoder_act_fns", "silu", up_.size(), kActivations);
    for (size_t level = 0; level < up_.size(); ++level) up_[level].activation = activations[level];
    info.input_channels = info.output_channels =
        config.integer("in_channels", 3, 1, Config::kMostChannels);
    info.latent_channels = config.integer("latent_channels", 32, 1, Config::kMostChannels);
    info.scale = int64_t{1} << (down_.size() - 1);
  }

  Value encode(Builder& b, Value x) const override {
    x = down_[0].layers > 0 ? conv(b, x, {"encoder.conv_in", down_[0].width})
                            : halve(b, x, "encoder.conv_in", down_[1].width, false);
    for (size_t level = 0; level < down_.size(); ++level) {
      const Stage& stage = down_[level];
      const std::string name = concat("encoder.down_blocks.", level, ".");
      for (int64_t layer = 0; layer < stage.layers; ++layer)
        x = block(b, x, concat(name, layer), stage);
      if (level + 1 < down_.size() && stage.layers > 0)
        x = halve(b, x, concat(name, stage.layers), down_[level + 1].width, true);
    }
    const Value shortcut =
        has_last_shortcut_ ? mean_of_channels(b, x, per_latent(down_)) : kNoValue;
    return conv(
        b, x, {.name = "encoder.conv_out", .filters = info.latent_channels, .residual = shortcut});
  }

  Value decode(Builder& b, Value x) const override {
    const Value shortcut = has_first_shortcut_ ? repeat_channels(b, x, per_latent(up_)) : kNoValue;
    x = conv(b, x, {.name = "decoder.conv_in", .filters = up_.back().width, .residual = shortcut});
    for (size_t level = up_.size(); level-- > 0;) {
      const Stage& stage = up_[level];
      const std::string name = concat("decoder.up_blocks.", level, ".");
      int64_t index = 0;
      if (level + 1 < up_.size() && stage.layers > 0)
        x = twice(b, x, concat(name, index++), stage.width, true);
      for (int64_t layer = 0; layer < stage.layers; ++layer)
        x = block(b, x, concat(name, index++), stage);
    }
    x = activate(b, norm(b, x, "decoder.norm_out"), last_activation_);
    return up_[0].layers > 0 ? conv(b, x, {"decoder.conv_out", info.output_channels})
                             : twice(b, x, "decoder.conv_out", info.output_channels, false);
  }

 private:
  int64_t per_latent(const std::vector<Stage>& stages) const {
    Config::require_multiple("the last block's width", stages.back().width, "latent_channels",
                             info.latent_channels);
    return stages.back().width / info.latent_channels;
  }

  Value block(Builder& b, Value x, const std::string& name, const Stage& stage) const {
    if (!stage.attends) return residual_block(b, x, name, stage);
    return gated_block(b, attend(b, x, name + ".attn", stage, head_dim_), name + ".conv_out",
                       stage.width);
  }

  Value halve(Builder& b, Value x, const std::string& name, int64_t width,
              bool has_shortcut) const {
    Value shortcut = kNoValue;
    if (has_shortcut) {
      const int64_t all = 4 * b.extent(x).channels;
      Config::require_multiple("four times a block's width", all, "the next one's", width);
      const auto [shuffle, rest] = folded(all / width);
      shortcut = mean_of_channels(b, shrink(b, x, shuffle), rest);
    }
    if (!unshuffles_)
      return conv(b, x,
                  {.name = name + ".conv", .filters = width, .stride = 2, .residual = shortcut});
    Config::require_multiple("a block's width", width, "the pixels of a shuffle", 4);
    const Value y = shrink(b, conv(b, x, {name + ".conv", width / 4}), kPixelShuffle);
    return has_shortcut ? sum(b, y, shortcut) : y;
  }

  Value twice(Builder& b, Value x, const std::string& name, int64_t width,
              bool has_shortcut) const {
    Value shortcut = kNoValue;
    if (has_shortcut) {
      const int64_t channels = b.extent(x).channels;
      Config::require_multiple("four times a block's width", 4 * width, "the next one's", channels);
      const auto [shuffle, rest] = folded(4 * width / channels);
      shortcut = enlarge(b, repeat_channels(b, x, rest), shuffle);
    }
    if (!shuffles_)
      return conv(
          b, x, {.name = name + ".conv", .filters = width, .residual = shortcut, .enlarges = true});
    const Value y = enlarge(b, conv(b, x, {name + ".conv", 4 * width}), kPixelShuffle);
    return has_shortcut ? sum(b, y, shortcut) : y;
  }

  int64_t head_dim_;
  std::vector<Stage> down_, up_;
  bool unshuffles_, shuffles_, has_last_shortcut_, has_first_shortcut_;
  std::string last_activation_;
};

}  // namespace

std::unique_ptr<Family> read_dc(Config& config) { return std::make_unique<Dc>(config); }

}  // namespace ht::vae

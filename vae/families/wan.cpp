// AutoencoderKLWan: the causal video VAE of Wan 2.1 and 2.2. The first frame stands alone, and each
// later latent frame stands for several.
#include "runtime/error.hpp"
#include "vae/families/family.hpp"

namespace ht::vae {
namespace {

constexpr int64_t kTaps = 3;
constexpr Shuffle kPatches{4, 1, 2};

Extent with_frames(Extent extent, int64_t frames, int64_t channels) {
  return {frames, extent.rows, extent.columns, channels, extent.dtype};
}

// Each frame from `first` on, beside the two before it. Those before `first` count as zero.
Value with_history(Builder& b, Value x, int64_t first = 0) {
  const Extent in = b.extent(x);
  const int64_t frames = in.frames - first, width = in.channels;
  std::vector<Route> routes;
  routes.reserve(kTaps);
  for (int64_t delay = 0; delay < kTaps; ++delay)
    routes.push_back({x,
                      {first, 1, {0, width}},
                      {delay, 1, {(kTaps - 1 - delay) * width, width}},
                      frames - delay});
  return route(b, with_frames(in, frames, kTaps * width), std::move(routes));
}

Value conv3d(Builder& b, Value x, const std::string& name, int64_t width,
             Value residual = kNoValue) {
  return conv(b, with_history(b, x),
              {.name = name,
               .filters = width,
               .weight_rank = 5,
               .frames = kTaps,
               .is_causal = true,
               .residual = residual});
}

Value mix_channels(Builder& b, Value x, const std::string& name, int64_t width) {
  return conv(b, x, {.name = name, .filters = width, .side = 1, .weight_rank = 5});
}

Value mix_frames(Builder& b, Value stacked, const std::string& name, int64_t width) {
  return conv(b, stacked,
              {.name = name + ".time_conv",
               .filters = width,
               .side = 1,
               .weight_rank = 5,
               .frames = kTaps});
}

// diffusers divides by the L2 norm, or by 1e-12 if that is larger, and multiplies by sqrt(C).
Value norm(Builder& b, Value x, const std::string& name, size_t weight_rank = 4) {
  std::vector<int64_t> shape(weight_rank, 1);
  shape[0] = b.extent(x).channels;
  return rms_norm(b, x, b.vector(name + ".gamma", shape), kNoWeight,
                  1e-24F / static_cast<float>(shape[0]));
}

Value resnet(Builder& b, Value x, const std::string& name, int64_t width) {
  Value h = conv3d(b, silu(b, norm(b, x, name + ".norm1")), name + ".conv1", width);
  h = silu(b, norm(b, h, name + ".norm2"));
  if (b.extent(x).channels != width) x = mix_channels(b, x, name + ".conv_shortcut", width);
  return conv3d(b, h, name + ".conv2", width, x);
}

Value attend(Builder& b, Value x, const std::string& name) {
  const int64_t width = b.extent(x).channels;
  const Value normal = norm(b, x, name + ".norm", 3);
  const auto third = [&](int64_t part) {
    return conv(b, normal,
                {.name = name + ".to_qkv", .filters = width, .side = 1, .parts = 3, .part = part});
  };
  const Value q = third(0), k = third(1), v = third(2);
  return conv(b, attention(b, q, k, v),
              {.name = name + ".proj", .filters = width, .side = 1, .residual = x});
}

Value middle(Builder& b, Value x, const std::string& name) {
  const int64_t width = b.extent(x).channels;
  x = attend(b, resnet(b, x, name + ".resnets.0", width), name + ".attentions.0");
  return resnet(b, x, name + ".resnets.1", width);
}

Value halve_frames(Builder& b, Value x, const std::string& name) {
  const Extent in = b.extent(x);
  const int64_t later = in.frames / 2;
  const Range all{0, in.channels};
  std::vector<Route> taps;
  taps.reserve(kTaps);
  for (int64_t tap = 0; tap < kTaps; ++tap)
    taps.push_back({x, {tap, 2, all}, {0, 1, {tap * in.channels, in.channels}}, later});
  const Value stacked = route(b, with_frames(in, later, kTaps * in.channels), std::move(taps));
  return route(b, with_frames(in, 1 + later, in.channels),
               {{mix_frames(b, stacked, name, in.channels), {0, 1, all}, {1, 1, all}, later},
                {x, {0, 1, all}, {0, 1, all}, 1}});
}

Value double_frames(Builder& b, Value x, const std::string& name) {
  const Extent in = b.extent(x);
  const int64_t later = in.frames - 1;
  const Range all{0, in.channels};
  const Value pairs = mix_frames(b, with_history(b, x, 1), name, 2 * in.channels);
  return route(b, with_frames(in, 1 + 2 * later, in.channels),
               {{pairs, {0, 1, all}, {1, 2, all}, later},
                {pairs, {0, 1, {in.channels, in.channels}}, {2, 2, all}, later},
                {x, {0, 1, all}, {0, 1, all}, 1}});
}

struct Resampling {
  bool in_space, in_time;
  int64_t factor() const { return (in_space ? 4 : 1) * (in_time ? 2 : 1); }
};

// Wan 2.2's shortcuts. A channel's frames and pixels lie side by side, and the frame that would
// come before the first is zero on the way down, and dropped on the way up.
Value mean_shortcut(Builder& b, Value x, Resampling by, int64_t width) {
  const int64_t channels = b.extent(x).channels, all = channels * by.factor();
  Config::require_multiple("a block's values a latent", all, "the next block's width", width);
  if (by.in_space) x = shrink(b, x, kPixelShuffle);
  if (const Extent in = b.extent(x); by.in_time)
    x = route(b, with_frames(in, 1 + in.frames / 2, all),
              {{x, {1, 2, {0, 4}}, {1, 1, {0, 4}}, in.frames / 2, channels},
               {x, {0, 2, {0, 4}}, {0, 1, {4, 4}}, 1 + in.frames / 2, channels}});
  return mean_of_channels(b, x, all / width);
}

Value repeating_shortcut(Builder& b, Value x, Resampling by, int64_t width) {
  const Extent in = b.extent(x);
  Config::require_multiple("a block's values a latent", width * by.factor(),
                           "the next block's width", in.channels);
  x = repeat_channels(b, x, width * by.factor() / in.channels);
  if (by.in_time)
    x = route(b, with_frames(in, 2 * in.frames - 1, 4 * width),
              {{x, {1, 1, {0, 4}}, {1, 2, {0, 4}}, in.frames - 1, width},
               {x, {0, 1, {4, 4}}, {0, 2, {0, 4}}, in.frames, width}});
  return enlarge(b, x, kPixelShuffle);
}

class Wan : public Family {
 public:
  explicit Wan(Config& config)
      : base_(config.integer("base_dim", 96, 1, Config::kMostChannels)),
        decoder_base_(config.integer("decoder_base_dim", base_, 1, Config::kMostChannels)),
        layers_(config.integer("num_res_blocks", 2, 1, Config::kMostLayers)),
        factors_(config.integers("dim_mult", {1, 2, 4, 4}, 1, 64)),
        halves_time_(config.flags("temperal_downsample", {false, true, true})),
        has_shortcuts_(config.flag("is_residual", false)),
        patch_(config.integer("patch_size", 1, 1, 2)) {
    const size_t levels = factors_.size();
    Config::require_length("dim_mult", levels, 1, Config::kMostLevels);
    Config::require_length("temperal_downsample", halves_time_.size(), levels - 1, levels - 1);
    for (const double dropout : config.numbers("dropout"))
      if (dropout != 0)
        fail(HT_UNSUPPORTED, "the config's dropout is ", dropout,
             ", which halotile does not implement; set it to 0");
    if (!config.numbers("attn_scales").empty())
      fail(HT_UNSUPPORTED,
           "the config has attn_scales, which halotile does not implement; it takes only an empty "
           "list");
    config.ignore({"scale_factor_temporal", "scale_factor_spatial", "clip_output"});
    const auto of_pixels = [&](const char* key) {
      const int64_t channels = config.integer(key, 3, 1, Config::kMostChannels);
      Config::require_multiple(key, channels, "the square of patch_size", patch_ * patch_);
      return channels / (patch_ * patch_);
    };
    info.is_video = 1;
    info.input_channels = of_pixels("in_channels");
    info.output_channels = of_pixels("out_channels");
    info.latent_channels = config.integer("z_dim", 16, 1, Config::kMostChannels);
    info.scale = patch_ << (levels - 1);
    info.time_scale = int64_t{1} << std::count(halves_time_.begin(), halves_time_.end(), true);
    clamps_pixels = true;
  }

  Value encode(Builder& b, Value x) const override {
    if (patch_ > 1) x = shrink(b, x, kPatches);
    x = conv3d(b, x, "encoder.conv_in", base_);
    int64_t modules = 0;  // without shortcuts, all are in one list
    const auto name_of = [&](size_t level, const std::string& part) {
      return "encoder.down_blocks." + (has_shortcuts_ ? concat(level, part) : concat(modules++));
    };
    for (size_t level = 0; level < factors_.size(); ++level) {
      const int64_t width = base_ * factors_[level];
      const bool is_last = level + 1 == factors_.size();
      const Resampling by{!is_last, !is_last && halves_time_[level]};
      const Value entry = x;
      for (int64_t layer = 0; layer < layers_; ++layer)
        x = resnet(b, x, name_of(level, concat(".resnets.", layer)), width);
      if (by.in_space) {
        const std::string name = name_of(level, ".downsampler");
        x = conv(b, x, {name + ".resample.1", width, 3, 2, true});
        if (by.in_time) x = halve_frames(b, x, name);
      }
      if (has_shortcuts_) x = sum(b, x, mean_shortcut(b, entry, by, width));
    }
    x = silu(b, norm(b, middle(b, x, "encoder.mid_block"), "encoder.norm_out"));
    x = conv3d(b, x, "encoder.conv_out", 2 * info.latent_channels);
    return mix_channels(b, x, "quant_conv", 2 * info.latent_channels);
  }

  Value decode(Builder& b, Value x) const override {
    x = mix_channels(b, x, "post_quant_conv", info.latent_channels);
    x = conv3d(b, x, "decoder.conv_in", decoder_base_ * factors_.back());
    x = middle(b, x, "decoder.mid_block");
    for (size_t level = factors_.size(); level-- > 0;) {
      const std::string name = concat("decoder.up_blocks.", factors_.size() - 1 - level);
      const int64_t width = decoder_base_ * factors_[level];
      const Value entry = x;
      for (int64_t layer = 0; layer <= layers_; ++layer)
        x = resnet(b, x, concat(name, ".resnets.", layer), width);
      if (level == 0) break;
      const Resampling by{true, halves_time_[level - 1]};
      const std::string upsampler = name + (has_shortcuts_ ? ".upsampler" : ".upsamplers.0");
      if (by.in_time) x = double_frames(b, x, upsampler);
      Conv layer{upsampler + ".resample.1",
                 has_shortcuts_ ? width : std::max<int64_t>(width / 2, 1)};
      if (has_shortcuts_) layer.residual = repeating_shortcut(b, entry, by, width);
      layer.enlarges = true;
      x = conv(b, x, layer);
    }
    x = conv3d(b, silu(b, norm(b, x, "decoder.norm_out")), "decoder.conv_out",
               info.output_channels * patch_ * patch_);
    return patch_ > 1 ? enlarge(b, x, kPatches) : x;
  }

 private:
  int64_t base_, decoder_base_, layers_;
  Config::Integers factors_;
  std::vector<bool> halves_time_;
  bool has_shortcuts_;
  int64_t patch_;
};

}  // namespace

std::unique_ptr<Family> read_wan(Config& config) { return std::make_unique<Wan>(config); }

}  // namespace ht::vae

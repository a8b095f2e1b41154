#include "train/model/unet_config.hpp"

#include <nlohmann/json.hpp>

#include "train/base/error.hpp"

namespace train {
namespace {

constexpr int64_t kMaxChannels = 16384;
constexpr int64_t kMaxSide = 16384;
constexpr size_t kMaxLevels = 12;
constexpr const char* kDown = "DownBlock2D";
constexpr const char* kAttentionDown = "AttnDownBlock2D";
constexpr const char* kUp = "UpBlock2D";
constexpr const char* kAttentionUp = "AttnUpBlock2D";
constexpr const char* kMiddle = "UNetMidBlock2D";

void refuse_unimplemented(Settings& settings) {
  constexpr std::pair<const char*, const char*> kOnlyDefaults[] = {
      {"_class_name", "UNet2DModel"},
      {"center_input_sample", "false"},
      {"time_embedding_type", "positional"},
      {"mid_block_type", kMiddle},
      {"mid_block_scale_factor", "1"},
      {"downsample_type", "conv"},
      {"upsample_type", "conv"},
      {"dropout", "0"},
      {"act_fn", "silu"},
      {"resnet_time_scale_shift", "default"},
      {"class_embed_type", ""}};
  for (const auto& [key, supported] : kOnlyDefaults) settings.require_default(key, supported);
  settings.ignore({"num_train_timesteps"});  // read only by learned time embeddings
}

void check_divisions(const UNetConfig& config, const Settings& settings) {
  const auto require_divides = [&](const char* key, int64_t divisor, int64_t channels) {
    if (divisor > 0 && channels % divisor != 0)
      settings.refuse(key, concat("it must divide a block's ", channels, " channels, and ", divisor,
                                  " does not"));
  };
  for (const UNetConfig::Level& level : config.levels) {
    require_divides("norm_num_groups", config.groups, level.channels);
    if (level.attends_down || level.attends_up)
      require_divides("attention_head_dim", config.head_dim, level.channels);
  }
  if (config.has_middle && config.middle_attends) {
    require_divides("attention_head_dim", config.head_dim, config.levels.back().channels);
    require_divides("attn_norm_num_groups", config.middle_attention_groups,
                    config.levels.back().channels);
  }
  if (config.height % config.size_multiple() != 0 || config.width % config.size_multiple() != 0)
    settings.refuse("sample_size",
                    concat("with ", config.levels.size(), " blocks it must be a multiple of ",
                           config.size_multiple()));
  if (config.frequency_shift >= config.levels.front().channels / 2)
    settings.refuse("freq_shift", "must be less than half the first block's channels");
}

}  // namespace

// The fallbacks are diffusers' defaults.
UNetConfig UNetConfig::read(Settings settings) {
  refuse_unimplemented(settings);
  UNetConfig config;
  const auto size = settings.integers("sample_size", {0}, 1, kMaxSide);
  config.channels = settings.integer("in_channels", 3, 1, kMaxChannels);
  const int64_t outputs = settings.integer("out_channels", 3, 1, kMaxChannels);
  const auto widths =
      settings.integers("block_out_channels", {224, 448, 672, 896}, 2, kMaxChannels);
  const auto down =
      settings.choices("down_block_types", {kDown, kAttentionDown, kAttentionDown, kAttentionDown},
                       {kDown, kAttentionDown});
  const auto up = settings.choices(
      "up_block_types", {kAttentionUp, kAttentionUp, kAttentionUp, kUp}, {kUp, kAttentionUp});
  config.layers_per_block = settings.integer("layers_per_block", 2, 1, 64);
  config.has_middle = !settings.is_null("mid_block_type");
  config.middle_attends = settings.flag("add_attention", true);
  config.head_dim = settings.is_null("attention_head_dim")
                        ? 0
                        : settings.integer("attention_head_dim", 8, 1, kMaxChannels);
  config.groups = static_cast<int>(settings.integer("norm_num_groups", 32, 1, kMaxChannels));
  config.middle_attention_groups =
      static_cast<int>(settings.integer("attn_norm_num_groups", config.groups, 1, kMaxChannels));
  config.norm_eps = settings.number("norm_eps", 1e-5, 1e-30, 1);
  config.pads_downsampling_evenly = settings.integer("downsample_padding", 1, 0, 1) == 1;
  config.embedding_width = settings.integer("time_embedding_dim", 0, 1, 4 * kMaxChannels);
  config.frequency_shift = settings.integer("freq_shift", 0, 0, kMaxChannels);
  config.cosines_first = settings.flag("flip_sin_to_cos", true);
  config.class_count = settings.integer("num_class_embeds", 0, 1, 1'000'000);
  settings.refuse_unknown_keys();

  if (size.empty() || size.size() > 2)
    settings.refuse("sample_size", "must be a side, or [height, width]");
  if (outputs != config.channels)
    settings.refuse("out_channels", concat("must equal in_channels, ", config.channels));
  if (widths.empty() || widths.size() > kMaxLevels)
    settings.refuse("block_out_channels", concat("must have from 1 to ", kMaxLevels, " entries"));
  const std::string one_each =
      concat("needs an entry for each of the ", widths.size(), " block_out_channels");
  if (down.size() != widths.size()) settings.refuse("down_block_types", one_each);
  if (up.size() != widths.size()) settings.refuse("up_block_types", one_each);

  config.height = size.front();
  config.width = size.back();
  if (config.embedding_width == 0) config.embedding_width = 4 * widths.front();
  for (size_t i = 0; i < widths.size(); ++i)
    config.levels.push_back(
        {widths[i], down[i] == kAttentionDown, up[up.size() - 1 - i] == kAttentionUp});
  check_divisions(config, settings);
  return config;
}

Json UNetConfig::to_json() const {
  const auto or_null = [](int64_t value) { return value == 0 ? Json() : Json(value); };
  Json json{{"_class_name", "UNet2DModel"},
            {"_diffusers_version", "0.35.0"},
            {"sample_size", height == width ? Json(height) : Json{height, width}},
            {"in_channels", channels},
            {"out_channels", channels},
            {"layers_per_block", layers_per_block},
            {"mid_block_type", has_middle ? Json(kMiddle) : Json()},
            {"add_attention", middle_attends},
            {"attention_head_dim", or_null(head_dim)},
            {"norm_num_groups", groups},
            {"attn_norm_num_groups", middle_attention_groups},
            {"norm_eps", norm_eps},
            {"downsample_padding", pads_downsampling_evenly ? 1 : 0},
            {"time_embedding_dim", embedding_width},
            {"freq_shift", frequency_shift},
            {"flip_sin_to_cos", cosines_first},
            {"num_class_embeds", or_null(class_count)}};
  for (size_t i = 0; i < levels.size(); ++i) {
    json["block_out_channels"].push_back(levels[i].channels);
    json["down_block_types"].push_back(levels[i].attends_down ? kAttentionDown : kDown);
    json["up_block_types"].push_back(levels[levels.size() - 1 - i].attends_up ? kAttentionUp : kUp);
  }
  return json;
}

}  // namespace train

#include "train/model/unet_config.hpp"

#include <nlohmann/json.hpp>

#include "train/base/shape.hpp"

namespace train {
namespace {

constexpr int64_t kMaxChannels = 16384;
constexpr int64_t kMaxSide = 16384;
constexpr size_t kMaxLevels = 12;
constexpr const char* kDown = "DownBlock2D";
constexpr const char* kUp = "UpBlock2D";

// What the two classes name differently.
struct Family {
  const char *name, *attention_down, *attention_up, *middle;
};
constexpr Family kPlain{"UNet2DModel", "AttnDownBlock2D", "AttnUpBlock2D", "UNetMidBlock2D"};
constexpr Family kWithText{"UNet2DConditionModel", "CrossAttnDownBlock2D", "CrossAttnUpBlock2D",
                           "UNetMidBlock2DCrossAttn"};

using OnlyDefaults = std::initializer_list<std::pair<const char*, const char*>>;

void require_defaults(Settings& settings, OnlyDefaults options) {
  for (const auto& [key, supported] : options) settings.require_default(key, supported);
}

bool names_a_text_model(Settings& settings) {
  if (settings.text("_class_name", "").empty()) return settings.has("cross_attention_dim");
  return settings.choice("_class_name", {kPlain.name, kWithText.name}) == kWithText.name;
}

void require_one_each(const Settings& settings, const char* key, size_t given, size_t levels) {
  if (given != levels)
    settings.refuse(key, concat("needs an entry for each of the ", levels, " block_out_channels"));
}

void require_divides(const Settings& settings, const char* key, int64_t divisor, int64_t channels) {
  if (channels % divisor != 0)
    settings.refuse(key, concat("it must divide a block's ", channels, " channels, and ", divisor,
                                " does not"));
}

bool attends_at(const UNetConfig& config, size_t level) {
  return config.levels[level].attends_down || config.levels[level].attends_up ||
         (level + 1 == config.levels.size() && config.has_middle && config.middle_attends);
}

void read_levels(UNetConfig& config, Settings& settings, bool takes_text) {
  const Family& family = takes_text ? kWithText : kPlain;
  const char *down_too = family.attention_down, *up_too = family.attention_up;
  using Names = Settings::Names;
  const auto widths = settings.integers(
      "block_out_channels", takes_text ? Shape{320, 640, 1280, 1280} : Shape{224, 448, 672, 896}, 2,
      kMaxChannels);
  const auto down = settings.choices("down_block_types",
                                     takes_text ? Names{down_too, down_too, down_too, kDown}
                                                : Names{kDown, down_too, down_too, down_too},
                                     {kDown, down_too});
  const auto up = settings.choices(
      "up_block_types",
      takes_text ? Names{kUp, up_too, up_too, up_too} : Names{up_too, up_too, up_too, kUp},
      {kUp, up_too});
  if (widths.empty() || widths.size() > kMaxLevels)
    settings.refuse("block_out_channels", concat("must have from 1 to ", kMaxLevels, " entries"));
  require_one_each(settings, "down_block_types", down.size(), widths.size());
  require_one_each(settings, "up_block_types", up.size(), widths.size());
  for (size_t i = 0; i < widths.size(); ++i)
    config.levels.push_back({widths[i], down[i] == down_too, up[up.size() - 1 - i] == up_too});
  settings.require_default("mid_block_type", family.middle);
  config.has_middle = !settings.is_null("mid_block_type");
}

void read_plain_options(UNetConfig& config, Settings& settings) {
  require_defaults(settings, {{"downsample_type", "conv"}, {"upsample_type", "conv"}});
  settings.ignore({"num_train_timesteps"});  // read only by learned time embeddings
  config.middle_attends = settings.flag("add_attention", true);
  config.head_dim = settings.is_null("attention_head_dim")
                        ? 0
                        : settings.integer("attention_head_dim", 8, 1, kMaxChannels);
  config.middle_attention_groups =
      static_cast<int>(settings.integer("attn_norm_num_groups", config.groups, 1, kMaxChannels));
  config.class_count = settings.integer("num_class_embeds", 0, 1, 1'000'000);
  for (UNetConfig::Level& level : config.levels)
    level.heads = config.head_dim == 0 ? 1 : level.channels / config.head_dim;
}

void read_text_options(UNetConfig& config, Settings& settings) {
  require_defaults(settings, {{"only_cross_attention", "false"},
                              {"mid_block_only_cross_attention", "false"},
                              {"dual_cross_attention", "false"},
                              {"addition_embed_type", ""},
                              {"num_class_embeds", ""},
                              {"num_attention_heads", ""},
                              {"encoder_hid_dim", ""},
                              {"encoder_hid_dim_type", ""},
                              {"reverse_transformer_layers_per_block", ""},
                              {"time_embedding_act_fn", ""},
                              {"timestep_post_act", ""},
                              {"time_cond_proj_dim", ""},
                              {"conv_in_kernel", "3"},
                              {"conv_out_kernel", "3"},
                              {"attention_type", "default"},
                              {"class_embeddings_concat", "false"}});
  // Only what is refused above reads these.
  settings.ignore({"addition_time_embed_dim", "addition_embed_type_num_heads",
                   "projection_class_embeddings_input_dim", "resnet_skip_time_act",
                   "resnet_out_scale_factor", "cross_attention_norm"});
  config.text_width = settings.integer("cross_attention_dim", 1280, 1, kMaxChannels);
  config.projects_linearly = settings.flag("use_linear_projection", false);
  config.upcasts_attention = settings.flag("upcast_attention", false);
  config.middle_attention_groups = config.groups;
  const auto by_level = [&](const char* key, int64_t fallback, int64_t most) {
    std::vector<int64_t> values = settings.integers(key, {fallback}, 1, most);
    if (values.size() == 1) values = std::vector(config.levels.size(), values.front());
    require_one_each(settings, key, values.size(), config.levels.size());
    return values;
  };
  // In this class, diffusers takes attention_head_dim for the number of heads.
  const auto heads = by_level("attention_head_dim", 8, kMaxChannels);
  const auto layers = by_level("transformer_layers_per_block", 1, 64);
  for (size_t i = 0; i < config.levels.size(); ++i)
    config.levels[i].heads = heads[i], config.levels[i].transformer_layers = layers[i];
}

void check_divisions(const UNetConfig& config, const Settings& settings) {
  for (size_t i = 0; i < config.levels.size(); ++i) {
    const UNetConfig::Level& level = config.levels[i];
    require_divides(settings, "norm_num_groups", config.groups, level.channels);
    if (attends_at(config, i))
      require_divides(settings, "attention_head_dim",
                      config.head_dim > 0 ? config.head_dim : level.heads, level.channels);
  }
  if (config.has_middle && config.middle_attends)
    require_divides(settings, "attn_norm_num_groups", config.middle_attention_groups,
                    config.levels.back().channels);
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
  const bool takes_text = names_a_text_model(settings);
  require_defaults(settings, {{"center_input_sample", "false"},
                              {"time_embedding_type", "positional"},
                              {"mid_block_scale_factor", "1"},
                              {"dropout", "0"},
                              {"act_fn", "silu"},
                              {"resnet_time_scale_shift", "default"},
                              {"class_embed_type", ""}});
  UNetConfig config;
  const auto size = settings.integers("sample_size", {0}, 1, kMaxSide);
  config.channels = settings.integer("in_channels", takes_text ? 4 : 3, 1, kMaxChannels);
  const int64_t outputs = settings.integer("out_channels", takes_text ? 4 : 3, 1, kMaxChannels);
  const auto layers = settings.integers("layers_per_block", {2}, 1, 64);
  if (layers.empty() || std::ranges::min(layers) != std::ranges::max(layers))
    settings.refuse("layers_per_block", "halotile implements only one number for all blocks");
  config.layers_per_block = layers.front();
  config.groups = static_cast<int>(settings.integer("norm_num_groups", 32, 1, kMaxChannels));
  config.norm_eps = settings.number("norm_eps", 1e-5, 1e-30, 1);
  config.pads_downsampling_evenly = settings.integer("downsample_padding", 1, 0, 1) == 1;
  config.embedding_width = settings.integer("time_embedding_dim", 0, 1, 4 * kMaxChannels);
  config.frequency_shift = settings.integer("freq_shift", 0, 0, kMaxChannels);
  config.cosines_first = settings.flag("flip_sin_to_cos", true);
  read_levels(config, settings, takes_text);
  (takes_text ? read_text_options : read_plain_options)(config, settings);
  settings.refuse_unknown_keys();

  if (size.empty() || size.size() > 2)
    settings.refuse("sample_size", "must be a side, or [height, width]");
  if (outputs != config.channels)
    settings.refuse("out_channels", concat("must equal in_channels, ", config.channels));
  config.height = size.front();
  config.width = size.back();
  if (config.embedding_width == 0) config.embedding_width = 4 * config.levels.front().channels;
  check_divisions(config, settings);
  return config;
}

const char* UNetConfig::class_name() const { return (takes_text() ? kWithText : kPlain).name; }

Json UNetConfig::to_json() const {
  const Family& family = takes_text() ? kWithText : kPlain;
  Json json{{"_class_name", family.name},
            {"_diffusers_version", kDiffusersVersion},
            {"sample_size", height == width ? Json(height) : Json{height, width}},
            {"in_channels", channels},
            {"out_channels", channels},
            {"layers_per_block", layers_per_block},
            {"mid_block_type", has_middle ? Json(family.middle) : Json()},
            {"norm_num_groups", groups},
            {"norm_eps", norm_eps},
            {"downsample_padding", pads_downsampling_evenly ? 1 : 0},
            {"time_embedding_dim", embedding_width},
            {"freq_shift", frequency_shift},
            {"flip_sin_to_cos", cosines_first}};
  for (size_t i = 0; i < levels.size(); ++i) {
    json["block_out_channels"].push_back(levels[i].channels);
    json["down_block_types"].push_back(levels[i].attends_down ? family.attention_down : kDown);
    json["up_block_types"].push_back(levels[levels.size() - 1 - i].attends_up ? family.attention_up
                                                                              : kUp);
    if (!takes_text()) continue;
    json["attention_head_dim"].push_back(levels[i].heads);
    json["transformer_layers_per_block"].push_back(levels[i].transformer_layers);
  }
  const auto or_null = [](int64_t value) { return value == 0 ? Json() : Json(value); };
  json.update(takes_text() ? Json{{"cross_attention_dim", text_width},
                                  {"use_linear_projection", projects_linearly},
                                  {"upcast_attention", upcasts_attention}}
                           : Json{{"add_attention", middle_attends},
                                  {"attention_head_dim", or_null(head_dim)},
                                  {"attn_norm_num_groups", middle_attention_groups},
                                  {"num_class_embeds", or_null(class_count)}});
  return json;
}

}  // namespace train

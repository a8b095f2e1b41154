#include "train/model/blocks.hpp"

namespace train {
namespace {

class Attention {
 public:
  Attention(ParameterList& list, const std::string& name, const UNetConfig::Level& level,
            int64_t source_width, Linear::Kind kind)
      : to_q_(list, name + ".to_q", level.channels, level.channels, kind),
        to_k_(list, name + ".to_k", source_width, level.channels, kind),
        to_v_(list, name + ".to_v", source_width, level.channels, kind),
        to_out_(list, name + ".to_out.0", level.channels, level.channels),
        heads_(level.heads) {}

  Value operator()(Tape& tape, const Value& x, const Value& source, const Value& residual) const {
    // One at a time: the order on the tape is the order of a sum in backward.
    const Value q = to_q_(tape, x);
    const Value k = to_k_(tape, source);
    const Value v = to_v_(tape, source);
    return to_out_(tape, attend(tape, q, k, v, heads_), residual);
  }

 private:
  Linear to_q_, to_k_, to_v_, to_out_;
  int64_t heads_;
};

// BasicTransformerBlock.
Block transformer_layer(ParameterList& list, const std::string& name, const UNetConfig& config,
                        const UNetConfig::Level& level) {
  const int64_t channels = level.channels, hidden = 4 * channels;
  const LayerNorm norm1(list, name + ".norm1", channels);
  const Attention to_self(list, name + ".attn1", level, channels, Linear::Kind::unbiased);
  const LayerNorm norm2(list, name + ".norm2", channels);
  const Attention to_text(list, name + ".attn2", level, config.text_width, Linear::Kind::unbiased);
  const LayerNorm norm3(list, name + ".norm3", channels);
  const Linear widen(list, name + ".ff.net.0.proj", channels, 2 * hidden);
  const Linear narrow(list, name + ".ff.net.2", hidden, channels);
  return [=](Tape& tape, Value x, const Conditions& conditions) {
    const Value normalised = norm1(tape, x);
    x = to_self(tape, normalised, normalised, x);
    x = to_text(tape, norm2(tape, x), conditions.text, x);
    return narrow(tape, geglu(tape, widen(tape, norm3(tape, x))), x);
  };
}

// SD 1.5 stores these as 1x1 filters, and SD 2 as matrices.
Linear projection(ParameterList& list, const std::string& name, const UNetConfig& config,
                  int64_t channels) {
  return {list, name, channels, channels,
          config.projects_linearly ? Linear::Kind::biased : Linear::Kind::filter};
}

}  // namespace

GroupNorm activated_norm(ParameterList& list, const std::string& name, const UNetConfig& config,
                         int64_t channels) {
  const ht_group_norm_desc desc{.groups = config.groups,
                                .eps = static_cast<float>(config.norm_eps),
                                .activation = HT_ACTIVATION_SILU};
  return {list, name, channels, desc};
}

Block resnet_block(ParameterList& list, const std::string& name, const UNetConfig& config,
                   int64_t inputs, int64_t outputs) {
  const GroupNorm norm1 = activated_norm(list, name + ".norm1", config, inputs);
  const Conv conv1(list, name + ".conv1", inputs, outputs);
  const Linear to_bias(list, name + ".time_emb_proj", config.embedding_width, outputs);
  const GroupNorm norm2 = activated_norm(list, name + ".norm2", config, outputs);
  const Conv conv2(list, name + ".conv2", outputs, outputs);
  std::optional<Linear> shortcut;
  if (inputs != outputs)
    shortcut.emplace(list, name + ".conv_shortcut", inputs, outputs, Linear::Kind::filter);
  return [=](Tape& tape, const Value& x, const Conditions& conditions) {
    const Value sample_bias = to_bias(tape, conditions.embedding);
    const Value residual = shortcut ? (*shortcut)(tape, x) : x;
    const Value inner = conv1(tape, norm1(tape, x), sample_bias);
    return conv2(tape, norm2(tape, inner), {}, residual);
  };
}

Block attention_block(ParameterList& list, const std::string& name, const UNetConfig& config,
                      const UNetConfig::Level& level, int groups) {
  const GroupNorm norm(list, name + ".group_norm", level.channels,
                       {.groups = groups, .eps = static_cast<float>(config.norm_eps)});
  const Attention attention(list, name, level, level.channels, Linear::Kind::biased);
  return [=](Tape& tape, const Value& x, const Conditions&) {
    const Value normalised = norm(tape, x);
    return attention(tape, normalised, normalised, x);
  };
}

Block transformer_block(ParameterList& list, const std::string& name, const UNetConfig& config,
                        const UNetConfig::Level& level) {
  constexpr float kEps = 1e-6F;  // whatever norm_eps is
  const GroupNorm norm(list, name + ".norm", level.channels,
                       {.groups = config.groups, .eps = kEps});
  const Linear project_in = projection(list, name + ".proj_in", config, level.channels);
  std::vector<Block> layers;
  layers.reserve(level.transformer_layers);
  for (int64_t i = 0; i < level.transformer_layers; ++i)
    layers.push_back(
        transformer_layer(list, concat(name, ".transformer_blocks.", i), config, level));
  const Linear project_out = projection(list, name + ".proj_out", config, level.channels);
  return [=](Tape& tape, const Value& x, const Conditions& conditions) {
    Value hidden = project_in(tape, norm(tape, x));
    for (const Block& layer : layers) hidden = layer(tape, hidden, conditions);
    return project_out(tape, hidden, x);
  };
}

}  // namespace train

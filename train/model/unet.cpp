#include "train/model/unet.hpp"

#include "train/model/layers.hpp"

namespace train {
namespace {

using Flow = UNet::Flow;

// Declares the layers in order, under diffusers' names. Each block is a unit.
class Builder {
 public:
  Builder(const UNetConfig& config, ParameterList& list) : config_(config), list_(list) {}

  std::vector<UNet::Unit> build() && {
    const int levels = static_cast<int>(config_.levels.size());
    add_entrance();
    for (int level = 0; level < levels; ++level) add_down_block(level, level + 1 < levels);
    if (config_.has_middle) add_middle_block();
    for (int level = levels - 1; level >= 0; --level) add_up_block(level, levels - 1 - level);
    add_exit();
    return std::move(units_);
  }

 private:
  void begin_unit() {
    list_.begin_unit();
    units_.emplace_back();
  }

  void add(UNet::Layer layer) { units_.back().push_back(std::move(layer)); }

  GroupNorm norm(const std::string& name, int64_t channels, int groups, ht_activation activation) {
    return {
        list_,
        name,
        channels,
        {.groups = groups, .eps = static_cast<float>(config_.norm_eps), .activation = activation}};
  }

  void add_conv(const std::string& name, int64_t outputs,
                Conv::Geometry geometry = Conv::kSame3x3) {
    add([conv = Conv(list_, name, channels_, outputs, geometry)](Tape& tape, Flow& flow) {
      flow.hidden = conv(tape, flow.hidden);
    });
    channels_ = outputs;
  }

  void keep_skip() {
    skip_channels_.push_back(channels_);
    add([](Tape&, Flow& flow) { flow.skips.push_back(flow.hidden); });
  }

  void join_skip() {
    channels_ += skip_channels_.back();
    skip_channels_.pop_back();
    add([](Tape& tape, Flow& flow) {
      flow.hidden = concatenate_channels(tape, flow.hidden, flow.skips.back());
      flow.skips.pop_back();
    });
  }

  void add_embedding() {
    const int64_t frequencies = config_.levels.front().channels;
    const int64_t width = config_.embedding_width;
    const Linear first(list_, "time_embedding.linear_1", frequencies, width);
    const Linear second(list_, "time_embedding.linear_2", width, width);
    std::optional<Embedding> classes;
    if (config_.class_count > 0)
      classes.emplace(list_, "class_embedding", config_.class_count, width);
    const auto desc = sized(
        ht_timestep_embedding_desc{.cosines_first = config_.cosines_first ? 1 : 0,
                                   .frequency_shift = static_cast<float>(config_.frequency_shift)});
    add([=](Tape& tape, Flow& flow) {
      const Tensor& timesteps = flow.inputs.timesteps;
      const Value waves{tape.empty({timesteps.size(0), frequencies}), nullptr};
      tape.device.call(ht_timestep_embedding, &desc, timesteps.get(), waves.data.get());
      const Value of_class = classes ? (*classes)(tape, flow.inputs.labels) : Value{};
      flow.embedding = silu(tape, second(tape, silu(tape, first(tape, waves)), of_class));
    });
  }

  void add_resnet(const std::string& name, int64_t outputs) {
    const GroupNorm norm1 = norm(name + ".norm1", channels_, config_.groups, HT_ACTIVATION_SILU);
    const Conv conv1(list_, name + ".conv1", channels_, outputs);
    const Linear projection(list_, name + ".time_emb_proj", config_.embedding_width, outputs);
    const GroupNorm norm2 = norm(name + ".norm2", outputs, config_.groups, HT_ACTIVATION_SILU);
    const Conv conv2(list_, name + ".conv2", outputs, outputs);
    std::optional<Conv> shortcut;
    if (channels_ != outputs)
      shortcut.emplace(list_, name + ".conv_shortcut", channels_, outputs, Conv::kPointwise);
    channels_ = outputs;
    add([=](Tape& tape, Flow& flow) {
      const Value sample_bias = projection(tape, flow.embedding);
      const Value residual = shortcut ? (*shortcut)(tape, flow.hidden) : flow.hidden;
      const Value inner = conv1(tape, norm1(tape, flow.hidden), sample_bias);
      flow.hidden = conv2(tape, norm2(tape, inner), {}, residual);
    });
  }

  void add_attention(const std::string& name, int groups) {
    const GroupNorm group_norm = norm(name + ".group_norm", channels_, groups, HT_ACTIVATION_NONE);
    const Linear to_q(list_, name + ".to_q", channels_, channels_);
    const Linear to_k(list_, name + ".to_k", channels_, channels_);
    const Linear to_v(list_, name + ".to_v", channels_, channels_);
    const Linear to_out(list_, name + ".to_out.0", channels_, channels_);
    const int64_t heads = config_.head_dim == 0 ? 1 : channels_ / config_.head_dim;
    add([=](Tape& tape, Flow& flow) {
      // One at a time: the order on the tape is the order of a sum in backward.
      const Value normalised = group_norm(tape, flow.hidden);
      const Value q = to_q(tape, normalised);
      const Value k = to_k(tape, normalised);
      const Value v = to_v(tape, normalised);
      flow.hidden = to_out(tape, attend(tape, q, k, v, heads), flow.hidden);
    });
  }

  void add_entrance() {
    begin_unit();
    add_embedding();
    channels_ = config_.channels;
    add_conv("conv_in", config_.levels.front().channels);
    keep_skip();
  }

  void add_down_block(int level, bool downsamples) {
    const std::string name = concat("down_blocks.", level);
    begin_unit();
    for (int64_t i = 0; i < config_.layers_per_block; ++i) {
      add_resnet(concat(name, ".resnets.", i), config_.levels[level].channels);
      if (config_.levels[level].attends_down)
        add_attention(concat(name, ".attentions.", i), config_.groups);
      keep_skip();
    }
    if (!downsamples) return;
    add_conv(name + ".downsamplers.0.conv", channels_,
             {.kernel = 3,
              .stride = 2,
              .pad_before = config_.pads_downsampling_evenly ? 1 : 0,
              .pad_after = 1});
    keep_skip();
  }

  void add_middle_block() {
    begin_unit();
    add_resnet("mid_block.resnets.0", channels_);
    if (config_.middle_attends)
      add_attention("mid_block.attentions.0", config_.middle_attention_groups);
    add_resnet("mid_block.resnets.1", channels_);
  }

  void add_up_block(int level, int index) {
    const std::string name = concat("up_blocks.", index);
    begin_unit();
    for (int64_t i = 0; i <= config_.layers_per_block; ++i) {
      join_skip();
      add_resnet(concat(name, ".resnets.", i), config_.levels[level].channels);
      if (config_.levels[level].attends_up)
        add_attention(concat(name, ".attentions.", i), config_.groups);
    }
    if (level == 0) return;
    add_conv(name + ".upsamplers.0.conv", channels_, Conv::kUpsampling);
  }

  // Too small to be a unit of its own.
  void add_exit() {
    add([last = norm("conv_norm_out", channels_, config_.groups, HT_ACTIVATION_SILU)](
            Tape& tape, Flow& flow) { flow.hidden = last(tape, flow.hidden); });
    add_conv("conv_out", config_.channels);
  }

  const UNetConfig& config_;
  ParameterList& list_;
  std::vector<UNet::Unit> units_;
  int64_t channels_ = 0;  // of the hidden value so far
  std::vector<int64_t> skip_channels_;
};

}  // namespace

UNet::UNet(UNetConfig config)
    : config_(std::move(config)), units_(Builder(config_, list_).build()) {}

Value UNet::forward(Tape& tape, const std::optional<UNetInputs>& inputs,
                    std::vector<size_t>& starts) const {
  ht_shards* shards = tape.parameters.shards();
  Flow flow;
  const Phase phase(tape.device, "forward");
  if (inputs) {
    flow = {.inputs = *inputs, .hidden = {inputs->pictures, nullptr}};
    if (const ht_dtype dtype = tape.parameters.dtype(); inputs->pictures.dtype() != dtype)
      flow.hidden.data = tape.device.dense_copy(inputs->pictures, dtype);
  }
  for (int unit = 0; unit <= last_unit(); ++unit) {
    if (unit > 0) tape.device.call(ht_shards_release, shards, unit - 1);
    tape.device.call(ht_shards_acquire, shards, unit);
    if (unit < last_unit()) tape.device.call(ht_shards_prefetch, shards, unit + 1);
    starts.push_back(tape.length());
    if (inputs)
      for (const Layer& layer : units_[unit]) layer(tape, flow);
  }
  return flow.hidden;
}

Tensor UNet::predict(const Parameters& parameters, const std::optional<UNetInputs>& inputs) const {
  Tape tape(parameters, false);
  std::vector<size_t> starts;
  const Value prediction = forward(tape, inputs, starts);
  tape.device.call(ht_shards_release, parameters.shards(), last_unit());
  return prediction.data;
}

void UNet::backpropagate(const Parameters& parameters, const std::optional<UNetInputs>& inputs,
                         int contributors,
                         const std::function<Tensor(const Tensor&)>& loss_gradient) const {
  Tape tape(parameters, true);
  std::vector<size_t> starts;
  if (const Value prediction = forward(tape, inputs, starts); inputs)
    *prediction.gradient = loss_gradient(prediction.data);

  const Phase phase(tape.device, "backward");
  ht_shards* shards = parameters.shards();
  for (int unit = last_unit(); unit >= 0; --unit) {
    tape.device.call(ht_shards_acquire, shards, unit);
    if (unit > 0) tape.device.call(ht_shards_prefetch, shards, unit - 1);
    tape.device.call(ht_shards_begin_gradients, shards, unit);
    tape.rewind_to(starts[unit]);
    tape.device.call(ht_shards_reduce_gradients, shards, unit, contributors);
    tape.device.call(ht_shards_release, shards, unit);
  }
}

}  // namespace train

#include "train/model/unet.hpp"

namespace train {
namespace {

using Flow = UNet::Flow;

// Declares the layers in order, under diffusers' names. Each down, middle or up block begins a
// unit.
class Builder {
 public:
  Builder(const UNetConfig& config, ParameterList& list, bool recomputes)
      : config_(config), list_(list), recomputes_(recomputes) {}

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
    unit_start_ = list_.elements();
  }

  // A rank holds two whole units and their gradients, and one of SD's blocks has 258 million.
  void split_large_unit() {
    constexpr int64_t kEnoughElements = 1 << 24;
    if (list_.elements() - unit_start_ >= kEnoughElements) begin_unit();
  }

  void add(UNet::Layer layer) { units_.back().push_back(std::move(layer)); }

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
      flow.conditions.embedding =
          silu(tape, second(tape, silu(tape, first(tape, waves)), of_class));
    });
  }

  void add_block(Block block) {
    add([block = std::move(block), recomputes = recomputes_](Tape& tape, Flow& flow) {
      const auto part = [&block, x = flow.hidden, conditions = flow.conditions](Tape& tape) {
        return block(tape, x, conditions);
      };
      flow.hidden = recomputes ? tape.recomputed(part) : part(tape);
    });
  }

  void add_resnet(const std::string& name, int64_t outputs) {
    split_large_unit();
    add_block(resnet_block(list_, name, config_, channels_, outputs));
    channels_ = outputs;
  }

  void add_attention(const std::string& name, const UNetConfig::Level& level, int groups) {
    split_large_unit();
    add_block(config_.takes_text() ? transformer_block(list_, name, config_, level)
                                   : attention_block(list_, name, config_, level, groups));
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
        add_attention(concat(name, ".attentions.", i), config_.levels[level], config_.groups);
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
      add_attention("mid_block.attentions.0", config_.levels.back(),
                    config_.middle_attention_groups);
    add_resnet("mid_block.resnets.1", channels_);
  }

  void add_up_block(int level, int index) {
    const std::string name = concat("up_blocks.", index);
    begin_unit();
    for (int64_t i = 0; i <= config_.layers_per_block; ++i) {
      join_skip();
      add_resnet(concat(name, ".resnets.", i), config_.levels[level].channels);
      if (config_.levels[level].attends_up)
        add_attention(concat(name, ".attentions.", i), config_.levels[level], config_.groups);
    }
    if (level == 0) return;
    add_conv(name + ".upsamplers.0.conv", channels_, Conv::kUpsampling);
  }

  // Too small to be a unit of its own.
  void add_exit() {
    add([last = activated_norm(list_, "conv_norm_out", config_, channels_)](
            Tape& tape, Flow& flow) { flow.hidden = last(tape, flow.hidden); });
    add_conv("conv_out", config_.channels);
  }

  const UNetConfig& config_;
  ParameterList& list_;
  bool recomputes_;
  std::vector<UNet::Unit> units_;
  int64_t unit_start_ = 0;  // the elements before the last unit
  int64_t channels_ = 0;    // of the hidden value so far
  std::vector<int64_t> skip_channels_;
};

}  // namespace

UNet::UNet(UNetConfig config, bool recomputes)
    : config_(std::move(config)), units_(Builder(config_, list_, recomputes).build()) {}

UNetInputs UNet::blank_inputs(Device& device, int64_t count) const {
  return {device.filled({count, config_.height, config_.width, config_.channels}, 0),
          device.filled({count}, 0), device.upload(std::vector<int64_t>(count)),
          config_.takes_text() ? device.filled({count, config_.text_length, config_.text_width}, 0)
                               : Tensor()};
}

Value UNet::forward(Tape& tape, const std::optional<UNetInputs>& inputs,
                    std::vector<size_t>& starts) const {
  ht_shards* shards = tape.parameters.shards();
  Flow flow;
  const Phase phase(tape.device, "forward");
  const auto constant = [&, dtype = tape.parameters.dtype()](const Tensor& input) -> Value {
    return {!input || input.dtype() == dtype ? input : tape.device.dense_copy(input, dtype)};
  };
  if (inputs) flow = {*inputs, constant(inputs->pictures), {.text = constant(inputs->text)}};
  for (int unit = 0; unit <= last_unit(); ++unit) {
    if (unit > 0) tape.device.call(ht_shards_release, shards, unit - 1);
    tape.device.wait_in(ht_shards_acquire, shards, unit);
    if (unit < last_unit()) tape.device.call(ht_shards_prefetch, shards, unit + 1);
    starts.push_back(tape.length());
    if (inputs)
      for (const Layer& layer : units_[unit]) layer(tape, flow);
  }
  return flow.hidden;
}

Tensor UNet::predict(const Parameters& parameters, const std::optional<UNetInputs>& inputs) const {
  Tape tape(parameters, Tape::Mode::prediction);
  std::vector<size_t> starts;
  const Value prediction = forward(tape, inputs, starts);
  tape.device.call(ht_shards_release, parameters.shards(), last_unit());
  return prediction.data;
}

void UNet::backpropagate(const Parameters& parameters, const std::optional<UNetInputs>& inputs,
                         const Round& round,
                         const std::function<Tensor(const Tensor&)>& loss_gradient) const {
  Tape tape(parameters, Tape::Mode::recording);
  std::vector<size_t> starts;
  if (const Value prediction = forward(tape, inputs, starts); inputs)
    *prediction.gradient = loss_gradient(prediction.data);

  const Phase phase(tape.device, "backward");
  ht_shards* shards = parameters.shards();
  for (int unit = last_unit(); unit >= 0; --unit) {
    tape.device.wait_in(ht_shards_acquire, shards, unit);
    if (unit > 0) tape.device.call(ht_shards_prefetch, shards, unit - 1);
    tape.device.wait_in(ht_shards_overwrite_gradients, shards, unit, round.is_first ? 1 : 0);
    tape.rewind_to(starts[unit]);
    tape.device.call(ht_shards_reduce_gradients, shards, unit, round.contributors);
    tape.device.call(ht_shards_release, shards, unit);
  }
}

}  // namespace train

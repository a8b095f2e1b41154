#include "train/tune/workload.hpp"

#include <numeric>

namespace train {
namespace {

class Maker {
 public:
  Maker(Device& device, const Call& call)
      : device_(device), call_(call), dtype_(dtype_named(call.dtype)) {}

  Workload convolution() {
    const ht_conv2d_desc desc = frame_desc();
    const Tensor x = random(input_shape()), y = random(output_shape());
    const Shape of_w{call_["filters"], call_["taps_h"], call_["taps_w"],
                     call_["channels"] / std::max(desc.groups, 1)};
    const Tensor w = random(of_w), bias = random_if("biased", {call_["filters"]});
    if (call_.pass == "conv_forward") {
      const Tensor residual = random_if("residual", y.shape());
      return workload({y}, [=](Device& device) {
        device.run(ht_conv2d_forward_workspace, ht_conv2d_forward,
                   {.desc = &desc,
                    .x = x.get(),
                    .weight = w.get(),
                    .bias = bias.get(),
                    .residual = residual.get(),
                    .y = y.get()});
      });
    }
    const bool of_input = call_.pass == "conv_input_gradient";
    const Tensor dx = of_input ? random(x.shape()) : Tensor();
    // Folded upsampling adds its bias in this pass, which costs a vendor as much as a residual.
    const Tensor so_far = of_input ? random_if(bias ? "biased" : "residual", x.shape()) : Tensor();
    const Tensor dw =
        of_input ? Tensor()
                 : device_.empty(of_w, call_["fp32_weights"] != 0 ? ht_dtype{HT_FLOAT32} : dtype_);
    return workload({of_input ? dx : dw}, [=](Device& device) {
      device.run(ht_conv2d_backward_workspace, ht_conv2d_backward,
                 {.desc = &desc,
                  .x = x.get(),
                  .weight = w.get(),
                  .dy = y.get(),
                  .dx_residual = so_far.get(),
                  .dx = dx.get(),
                  .dweight = dw.get()});
    });
  }

  Workload frames() {
    const auto as_video = [&](Shape shape) {
      shape.insert(shape.begin(), 1);
      return random(shape);
    };
    const ht_conv2d_desc frame = frame_desc();
    const Tensor x = as_video(input_shape()), y = as_video(output_shape());
    const Tensor w = random(
        {call_["filters"], call_["depth"], call_["taps_h"], call_["taps_w"], call_["channels"]});
    return workload({y}, [=](Device& device) {
      const auto desc =
          sized(ht_conv3d_desc{.pad_front = static_cast<int32_t>(w.size(1) - 1), .frame = &frame});
      device.run(ht_conv3d_forward_workspace, ht_conv3d_forward,
                 {.desc = &desc, .x = x.get(), .weight = w.get(), .y = y.get()});
    });
  }

  Workload attention() {
    // As models keep them: the heads side by side in a token.
    const auto heads = [&](const char* length, const char* dim) {
      return random({call_["batch"], call_[length], call_["heads"], call_[dim]})
          .permute({0, 2, 1, 3});
    };
    const auto desc = sized(ht_attention_desc{.causal = number("causal")});
    const Tensor q = heads("queries", "dim"), k = heads("keys", "dim"),
                 v = heads("keys", "value_dim");
    const Tensor mask =
        random_if("mask", {call_["mask"] == 2 ? call_["queries"] : 1, call_["keys"]});
    const Tensor out = heads("queries", "value_dim"),
                 lse = device_.empty({q.size(0), q.size(1), q.size(2)});
    const auto forward = [=](Device& device) {
      device.run(ht_attention_forward_workspace, ht_attention_forward,
                 {.desc = &desc,
                  .q = q.get(),
                  .k = k.get(),
                  .v = v.get(),
                  .mask = mask.get(),
                  .out = out.get(),
                  .lse = lse.get()});
    };
    if (call_.pass == "attention_forward") return workload({out, lse}, forward);
    forward(device_);
    const Tensor dout = heads("queries", "value_dim"), dq = heads("queries", "dim");
    const Tensor dk = heads("keys", "dim"), dv = heads("keys", "value_dim");
    return workload({dq, dk, dv}, [=](Device& device) {
      device.run(ht_attention_backward_workspace, ht_attention_backward,
                 {.desc = &desc,
                  .q = q.get(),
                  .k = k.get(),
                  .v = v.get(),
                  .mask = mask.get(),
                  .out = out.get(),
                  .lse = lse.get(),
                  .dout = dout.get(),
                  .dq = dq.get(),
                  .dk = dk.get(),
                  .dv = dv.get()});
    });
  }

 private:
  int32_t number(const char* name) const { return static_cast<int32_t>(call_[name]); }

  // The padding makes the input as many times as large as the output as the stride says.
  ht_conv2d_desc frame_desc() const {
    const auto before = [&](const char* taps) { return (number(taps) - 1) / 2; };
    const auto after = [&](const char* taps, const char* stride) {
      return std::max(number(taps) - number(stride) - before(taps), 0);
    };
    return sized(ht_conv2d_desc{.stride_h = number("stride_h"),
                                .stride_w = number("stride_w"),
                                .pad_top = before("taps_h"),
                                .pad_bottom = after("taps_h", "stride_h"),
                                .pad_left = before("taps_w"),
                                .pad_right = after("taps_w", "stride_w"),
                                .groups = call_.pass == "conv_frames" ? 1 : number("groups"),
                                .allow_vendor = number("vendor")});
  }
  Shape input_shape() const {
    return {call_["batch"], call_["rows"] * call_["stride_h"], call_["width"] * call_["stride_w"],
            call_["channels"]};
  }
  Shape output_shape() const {
    return {call_["batch"], call_["rows"], call_["width"], call_["filters"]};
  }

  Tensor random(const Shape& shape) {
    const double count = std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies());
    if (count < 1 || count > 0x1p40)
      fail("it has a tensor of ", shape_text(shape),
           ", but each must have from 1 to 2^40 elements");
    const Tensor values = device_.random({1, element_count(shape)}, device_.upload({drawn_++}),
                                         {.distribution = HT_RANDOM_NORMAL}, Purpose::noise);
    return device_.dense_copy(values, dtype_).reshape(shape);
  }
  Tensor random_if(const char* flag, const Shape& shape) {
    return call_[flag] != 0 ? random(shape) : Tensor();
  }

  Workload workload(Tensors outputs, const std::function<void(Device&)>& queue) const {
    return {[queue, &device = device_] { queue(device); }, std::move(outputs), dtype_};
  }

  Device& device_;
  const Call& call_;
  ht_dtype dtype_;
  int64_t drawn_ = 0;
};

}  // namespace

Workload make_workload(Device& device, const Call& call) {
  Maker maker(device, call);
  if (call.pass.starts_with("attention")) return maker.attention();
  return call.pass == "conv_frames" ? maker.frames() : maker.convolution();
}

}  // namespace train

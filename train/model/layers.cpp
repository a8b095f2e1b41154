#include "train/model/layers.hpp"

namespace train {
namespace {

using Start = ParameterSpec::Start;

WeightAndBias add_uniform(ParameterList& list, const std::string& name, const Shape& shape) {
  const int64_t fan_in = element_count(shape) / shape[0];
  return {list.add({name + ".weight", shape, Start::uniform, fan_in}),
          list.add({name + ".bias", {shape[0]}, Start::uniform, fan_in})};
}

WeightAndBias add_affine(ParameterList& list, const std::string& name, int64_t channels) {
  return {list.add({name + ".weight", {channels}, Start::ones}),
          list.add({name + ".bias", {channels}, Start::zeros})};
}

Tensor as_tokens(const Tensor& tensor) {
  return tensor ? tensor.reshape({tensor.size(0), -1, tensor.size(-1)}) : tensor;
}

Tensor as_rows(const Tensor& tensor) {
  return tensor ? tensor.reshape({-1, tensor.size(-1)}) : tensor;
}

void gemm(const Tape& tape, const Tensor& a, const Tensor& b, const Tensor& c,
          const Tensor& bias = {}, const Tensor& residual = {}) {
  tape.device.run(ht_gemm_workspace, ht_gemm,
                  {.a = a.get(),
                   .b = b.get(),
                   .bias = bias.get(),
                   .residual = residual.get(),
                   .c = c.get(),
                   .prefer_vendor = tape.trains() && tape.device.may_use_vendor_gemm() ? 1 : 0});
}

}  // namespace

Conv::Conv(ParameterList& list, const std::string& name, int64_t inputs, int64_t outputs,
           Geometry geometry)
    : own_(add_uniform(list, name, {outputs, geometry.kernel, geometry.kernel, inputs})),
      desc_(sized(ht_conv2d_desc{.stride_h = geometry.stride,
                                 .stride_w = geometry.stride,
                                 .pad_top = geometry.pad_before,
                                 .pad_bottom = geometry.pad_after,
                                 .pad_left = geometry.pad_before,
                                 .pad_right = geometry.pad_after,
                                 .upsample = geometry.upsamples ? 1 : 0})) {}

Value Conv::operator()(Tape& tape, const Value& x, const Value& sample_bias,
                       const Value& residual) const {
  const Tensor weight = tape.parameters.value(own_.weight);
  const auto side = [&](int dim) {
    return ((x.data.size(dim) << desc_.upsample) + desc_.pad_top + desc_.pad_bottom -
            weight.size(dim)) /
               desc_.stride_h +
           1;
  };
  ht_conv2d_desc desc = desc_;
  desc.allow_vendor = tape.trains() ? 1 : 0;
  Value y = tape.new_value({x.data.size(0), side(1), side(2), weight.size(0)});
  tape.device.run(ht_conv2d_forward_workspace, ht_conv2d_forward,
                  {.desc = &desc,
                   .x = x.data.get(),
                   .weight = weight.get(),
                   .bias = tape.parameters.value(own_.bias).get(),
                   .sample_bias = sample_bias.data.get(),
                   .residual = residual.data.get(),
                   .y = y.data.get()});

  tape.on_backward([*this, desc, x, dy = y.gradient, dsample_bias = sample_bias.gradient,
                    dresidual = residual.gradient](Tape& tape) {
    tape.add_gradient(dresidual, *dy);
    const auto [so_far, dx] = tape.accumulate(x.gradient, x.data.shape());
    const Tensor per_sample = dsample_bias ? tape.empty({dy->size(0), dy->size(3)}) : Tensor();
    tape.device.run(ht_conv2d_backward_workspace, ht_conv2d_backward,
                    {.desc = &desc,
                     .x = x.data.get(),
                     .weight = tape.parameters.value(own_.weight).get(),
                     .dy = dy->get(),
                     .dx_residual = so_far.get(),
                     .dx = dx.get(),
                     .dweight = tape.parameters.gradient(own_.weight).get(),
                     .dbias = tape.parameters.gradient(own_.bias).get(),
                     .dsample_bias = per_sample.get()});
    tape.add_gradient(dsample_bias, per_sample);
  });
  return y;
}

Linear::Linear(ParameterList& list, const std::string& name, int64_t inputs, int64_t outputs,
               Kind kind)
    : weight_(
          list.add({name + ".weight",
                    kind == Kind::filter ? Shape{outputs, 1, 1, inputs} : Shape{outputs, inputs},
                    Start::uniform, inputs})) {
  if (kind != Kind::unbiased) bias_ = list.add({name + ".bias", {outputs}, Start::uniform, inputs});
}

Value Linear::operator()(Tape& tape, const Value& x, const Value& residual) const {
  const Tensor weight = as_rows(tape.parameters.value(weight_));
  Shape shape = x.data.shape();
  shape.back() = weight.size(0);
  Value y = tape.new_value(shape);
  gemm(tape, as_rows(x.data), weight.transpose(), as_rows(y.data),
       bias_ ? tape.parameters.value(*bias_) : Tensor(), as_rows(residual.data));

  tape.on_backward([*this, x, gradient = y.gradient, dresidual = residual.gradient](Tape& tape) {
    tape.add_gradient(dresidual, *gradient);
    const Tensor dy = as_rows(*gradient);
    gemm(tape, dy.transpose(), as_rows(x.data), as_rows(tape.parameters.gradient(weight_)));
    if (bias_)
      tape.device.run(ht_channel_sums_workspace, ht_channel_sums,
                      {.x = dy.reshape({1, 1, -1, dy.size(1)}).get(),
                       .total = tape.parameters.gradient(*bias_).get()});
    if (const auto [so_far, dx] = tape.accumulate(x.gradient, x.data.shape()); dx)
      gemm(tape, dy, as_rows(tape.parameters.value(weight_)), as_rows(dx), {}, as_rows(so_far));
  });
  return y;
}

LayerNorm::LayerNorm(ParameterList& list, const std::string& name, int64_t channels)
    : own_(add_affine(list, name, channels)) {}

Value LayerNorm::operator()(Tape& tape, const Value& x) const {
  Value y = tape.new_value(x.data.shape());
  const Tensor stats = tape.device.empty({x.data.size(0), as_tokens(x.data).size(1), 2});
  tape.device.run(ht_layer_norm_forward_workspace, ht_layer_norm_forward,
                  {.x = as_tokens(x.data).get(),
                   .weight = tape.parameters.value(own_.weight).get(),
                   .bias = tape.parameters.value(own_.bias).get(),
                   .y = as_tokens(y.data).get(),
                   .stats = stats.get()});

  tape.on_backward([*this, x, stats, dy = y.gradient](Tape& tape) {
    const auto [so_far, dx] = tape.accumulate(x.gradient, x.data.shape());
    tape.device.run(ht_layer_norm_backward_workspace, ht_layer_norm_backward,
                    {.x = as_tokens(x.data).get(),
                     .weight = tape.parameters.value(own_.weight).get(),
                     .bias = tape.parameters.value(own_.bias).get(),
                     .stats = stats.get(),
                     .dy = as_tokens(*dy).get(),
                     .dsum = as_tokens(so_far).get(),
                     .dx = as_tokens(dx).get(),
                     .dweight = tape.parameters.gradient(own_.weight).get(),
                     .dbias = tape.parameters.gradient(own_.bias).get()});
  });
  return y;
}

GroupNorm::GroupNorm(ParameterList& list, const std::string& name, int64_t channels,
                     ht_group_norm_desc desc)
    : own_(add_affine(list, name, channels)), desc_(sized(desc)) {}

Value GroupNorm::operator()(Tape& tape, const Value& x) const {
  Value y = tape.new_value(x.data.shape());
  const Tensor stats = tape.device.empty({x.data.size(0), desc_.groups, 2});
  tape.device.run(ht_group_norm_forward_workspace, ht_group_norm_forward,
                  {.desc = &desc_,
                   .x = x.data.get(),
                   .weight = tape.parameters.value(own_.weight).get(),
                   .bias = tape.parameters.value(own_.bias).get(),
                   .y = y.data.get(),
                   .stats = stats.get()});

  tape.on_backward([*this, x, stats, dy = y.gradient](Tape& tape) {
    const auto [so_far, dx] = tape.accumulate(x.gradient, x.data.shape());
    tape.device.run(ht_group_norm_backward_workspace, ht_group_norm_backward,
                    {.desc = &desc_,
                     .x = x.data.get(),
                     .weight = tape.parameters.value(own_.weight).get(),
                     .bias = tape.parameters.value(own_.bias).get(),
                     .stats = stats.get(),
                     .dy = dy->get(),
                     .dx_residual = so_far.get(),
                     .dx = dx.get(),
                     .dweight = tape.parameters.gradient(own_.weight).get(),
                     .dbias = tape.parameters.gradient(own_.bias).get()});
  });
  return y;
}

Embedding::Embedding(ParameterList& list, const std::string& name, int64_t rows, int64_t width)
    : table_(list.add({name + ".weight", {rows, width}, Start::normal})) {}

Value Embedding::operator()(Tape& tape, const Tensor& indices) const {
  const Tensor table = tape.parameters.value(table_);
  Value y = tape.new_value({indices.size(0), table.size(1)});
  tape.device.call(ht_embedding_forward, table.get(), indices.get(), y.data.get());
  tape.on_backward([*this, indices, dy = y.gradient](Tape& tape) {
    tape.device.call(ht_embedding_backward, indices.get(), dy->get(),
                     tape.parameters.gradient(table_).get());
  });
  return y;
}

Value silu(Tape& tape, const Value& x) {
  Value y = tape.new_value(x.data.shape());
  tape.device.call(ht_silu_forward, x.data.get(), y.data.get());
  tape.on_backward([x, dy = y.gradient](Tape& tape) {
    const Tensor dx = tape.empty(x.data.shape());
    tape.device.call(ht_silu_backward, x.data.get(), dy->get(), dx.get());
    tape.add_gradient(x.gradient, dx);
  });
  return y;
}

Value concatenate_channels(Tape& tape, const Value& first, const Value& second) {
  const Span left{0, first.data.size(3)};
  const Span right{left.count, second.data.size(3)};
  Shape shape = first.data.shape();
  shape[3] += right.count;
  Value y = tape.new_value(shape);
  tape.device.copy(first.data, y.data.slice(3, left));
  tape.device.copy(second.data, y.data.slice(3, right));
  tape.on_backward(
      [=, dfirst = first.gradient, dsecond = second.gradient, dy = y.gradient](Tape& tape) {
        tape.add_gradient(dfirst, dy->slice(3, left));
        tape.add_gradient(dsecond, dy->slice(3, right));
      });
  return y;
}

Value geglu(Tape& tape, const Value& x) {
  Shape shape = x.data.shape();
  shape[3] /= 2;
  const Span plain{0, shape[3]}, gate{shape[3], shape[3]};
  Value y = tape.new_value(shape);
  tape.device.run(ht_glu_forward_workspace, ht_glu_forward,
                  {.activation = HT_ACTIVATION_GELU,
                   .x = x.data.slice(3, plain).get(),
                   .gate = x.data.slice(3, gate).get(),
                   .y = y.data.get()});

  tape.on_backward([x, plain, gate, dy = y.gradient](Tape& tape) {
    const Tensor dx = tape.empty(x.data.shape());
    tape.device.run(ht_glu_backward_workspace, ht_glu_backward,
                    {.activation = HT_ACTIVATION_GELU,
                     .x = x.data.slice(3, plain).get(),
                     .gate = x.data.slice(3, gate).get(),
                     .dy = dy->get(),
                     .dx = dx.slice(3, plain).get(),
                     .dgate = dx.slice(3, gate).get()});
    tape.add_gradient(x.gradient, dx);
  });
  return y;
}

Value attend(Tape& tape, const Value& q, const Value& k, const Value& v, int64_t heads) {
  const Shape shape = q.data.shape();
  const auto by_head = [shape, heads](const Tensor& image) {
    return image.reshape({shape[0], -1, heads, shape[3] / heads}).permute({0, 2, 1, 3});
  };
  Value out = tape.new_value(shape);
  const Tensor lse = tape.device.empty({shape[0], heads, shape[1] * shape[2]});
  tape.device.run(ht_attention_forward_workspace, ht_attention_forward,
                  {.q = by_head(q.data).get(),
                   .k = by_head(k.data).get(),
                   .v = by_head(v.data).get(),
                   .out = by_head(out.data).get(),
                   .lse = lse.get()});

  tape.on_backward([=](Tape& tape) {
    const Tensor dq = tape.empty(shape);
    const Tensor dk = tape.empty(k.data.shape());
    const Tensor dv = tape.empty(v.data.shape());
    tape.device.run(ht_attention_backward_workspace, ht_attention_backward,
                    {.q = by_head(q.data).get(),
                     .k = by_head(k.data).get(),
                     .v = by_head(v.data).get(),
                     .out = by_head(out.data).get(),
                     .lse = lse.get(),
                     .dout = by_head(*out.gradient).get(),
                     .dq = by_head(dq).get(),
                     .dk = by_head(dk).get(),
                     .dv = by_head(dv).get()});
    tape.add_gradient(q.gradient, dq);
    tape.add_gradient(k.gradient, dk);
    tape.add_gradient(v.gradient, dv);
  });
  return out;
}

}  // namespace train

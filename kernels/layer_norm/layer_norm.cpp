#include "kernels/layer_norm/layer_norm.hpp"

#include "kernels/dispatch.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {
namespace {

ht_layer_norm_desc read_desc(const ht_layer_norm_desc* given) {
  ht_layer_norm_desc desc = read_optional_struct(given, "desc");
  desc.eps = positive_or("eps", desc.eps, 1e-5F);
  return desc;
}

void require_with(const View& view, const View& other, const char* other_name) {
  if (view && !other) refuse(view.name, " is given, but ", other_name, " is null; give both");
}

void check_rotation(const LayerNorm& op) {
  require_with(op.cos, op.sin, "sin");
  require_with(op.sin, op.cos, "cos");
  if (!op.cos) return;
  require_rank(op.cos, 2, "[P,R]");
  require_same_shape(op.sin, op.cos);
  const auto divides = [](int64_t part, int64_t whole) {
    return whole == 0 || (part > 0 && whole % part == 0);
  };
  if (!divides(op.cos.shape[0], op.length()) || !divides(op.cos.shape[1], op.channels()) ||
      op.cos.shape[1] % 2 != 0)
    refuse("cos is ", op.cos.dims(), " ([P,R]) and x is ", op.x.dims(),
           " ([B,L,C]), but P must divide L, and R must be even and divide C");
}

using Views = std::initializer_list<View>;

void check(const LayerNorm& op, Views like_x, Views by_sample, Views by_channel) {
  require_rank(op.x, 3, "[B,L,C]");
  if (op.channels() == 0) refuse("x is ", op.x.dims(), ", but a row needs at least one channel");
  for (const View& view : like_x) require_same_shape(view, op.x);
  for (const View& view : by_sample) require_shape(view, {op.samples(), op.channels()}, "[B,C]");
  for (const View& view : by_channel) require_shape(view, {op.channels()}, "[C]");
  for (const Views& views : {like_x, by_sample, by_channel, Views{op.x, op.cos, op.sin}})
    for (const View& view : views) require_float(view);
  require_shape(op.stats, {op.samples(), op.length(), 2}, "[B,L,2]");
  require_dtype(op.stats, DType::f32);
  check_rotation(op);
}

template <class Args>
LayerNorm read_inputs(const Args& args, Operands& operands) {
  return {.desc = read_desc(args.desc),
          .x = operands.input(args.x, "x"),
          .branch = operands.optional_input(args.branch, "branch"),
          .gate = operands.optional_input(args.gate, "gate"),
          .weight = operands.optional_input(args.weight, "weight"),
          .bias = operands.optional_input(args.bias, "bias"),
          .scale = operands.optional_input(args.scale, "scale"),
          .cos = operands.optional_input(args.cos, "cos"),
          .sin = operands.optional_input(args.sin, "sin")};
}

}  // namespace

Plan plan_layer_norm_forward(const ht_layer_norm_forward_args& args, Operands& operands,
                             const Stream& stream) {
  LayerNorm op = read_inputs(args, operands);
  op.shift = operands.optional_input(args.shift, "shift");
  op.sum = operands.optional_output(args.sum, "sum");
  op.y = operands.output(args.y, "y");
  op.stats = operands.optional_output(args.stats, "stats");
  check(op, {op.branch, op.sum, op.y}, {op.gate, op.scale, op.shift}, {op.weight, op.bias});
  require_with(op.branch, op.sum, "sum");
  require_with(op.sum, op.branch, "branch");
  require_with(op.gate, op.branch, "branch");
  return op.x.elements() == 0 ? Plan() : plan_on(stream, op);
}

Plan plan_layer_norm_backward(const ht_layer_norm_backward_args& args, Operands& operands,
                              const Stream& stream) {
  LayerNormBackward op{read_inputs(args, operands),
                       operands.input(args.dy, "dy"),
                       operands.optional_input(args.dsum, "dsum"),
                       operands.optional_output(args.dx, "dx"),
                       operands.optional_output(args.dbranch, "dbranch"),
                       operands.optional_output(args.dgate, "dgate"),
                       operands.optional_output(args.dweight, "dweight"),
                       operands.optional_output(args.dbias, "dbias"),
                       operands.optional_output(args.dscale, "dscale"),
                       operands.optional_output(args.dshift, "dshift")};
  LayerNorm& norm = op.norm;
  norm.stats = operands.input(args.stats, "stats");
  check(norm, {norm.branch, op.dy, op.dsum, op.dx, op.dbranch},
        {norm.gate, norm.scale, op.dgate, op.dscale, op.dshift},
        {norm.weight, norm.bias, op.dweight, op.dbias});
  if (norm.x.elements() > 0) require_with(op.dgate, norm.branch, "branch");
  if (!op.dgate) norm.branch = {};
  return plan_on(stream, op);
}

}  // namespace ht

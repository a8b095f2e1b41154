// Checks a 2D convolution's operands.
#include "kernels/conv/conv.hpp"

#include "kernels/conv/prologue.hpp"
#include "kernels/dispatch.hpp"

namespace ht {
namespace {

void check_biases(const View& bias, const View& sample_bias, const View& y) {
  require_shape(bias, {y.shape[3]}, "[K]");
  require_shape(sample_bias, {y.shape[0], y.shape[3]}, "[N,K]");
  require_same_dtype_or_f32(bias, y);
  require_same_dtype_or_f32(sample_bias, y);
}

}  // namespace

Plan plan_conv2d_forward(const ht_conv2d_forward_args& args, Operands& operands,
                         const Stream& stream) {
  const View x = operands.input(args.x, "x");
  const View w = operands.input(args.weight, "weight");
  const View residual = operands.optional_input(args.residual, "residual");
  const View y = operands.output(args.y, "y", {residual});
  const ht_conv2d_desc desc = read_conv_desc(args.desc);
  Correlation op = check_layer(desc, shape_after_prologue(desc, x, w), w, y, stream);
  op.bias = operands.optional_input(args.bias, "bias");
  op.sample_bias = operands.optional_input(args.sample_bias, "sample_bias");
  op.residual = residual;
  check_biases(op.bias, op.sample_bias, y);
  require_same_shape(residual, y);
  require_same_dtype(residual, y);
  if (y.elements() == 0) return {};
  Plan plan = has_prologue(desc) ? plan_with_prologue(desc, x, op, stream) : plan_on(stream, op);
  note_cpu_engine(plan, "conv2d_forward", op, stream);
  return plan;
}

Plan plan_conv2d_backward(const ht_conv2d_backward_args& args, Operands& operands,
                          const Stream& stream) {
  const View x = operands.input(args.x, "x");
  const View w = operands.input(args.weight, "weight");
  const View dy = operands.input(args.dy, "dy");
  const View dx_residual = operands.optional_input(args.dx_residual, "dx_residual");
  const View dx = operands.optional_output(args.dx, "dx", {dx_residual});
  const View dw = operands.optional_output(args.dweight, "dweight");
  const View dbias = operands.optional_output(args.dbias, "dbias");
  const View dsample_bias = operands.optional_output(args.dsample_bias, "dsample_bias");
  const ht_conv2d_desc desc = read_conv_desc(args.desc);
  const Correlation layer = check_layer(desc, shape_after_prologue(desc, x, w), w, dy, stream);
  for (const View& view : {dx, dx_residual}) {
    require_same_shape(view, x);
    require_same_dtype(view, x);
  }
  require_same_shape(dw, w);
  require_same_dtype_or_f32(dw, w);
  check_biases(dbias, dsample_bias, dy);

  const ConvGradients wanted{dx, dx_residual, dw, dbias, dsample_bias};
  Plan plan = has_prologue(desc) ? plan_gradients_with_prologue(desc, x, layer, wanted, stream)
                                 : plan_gradients(layer, wanted, stream);
  note_cpu_engine(plan, "conv2d_backward", layer, stream);
  return plan;
}

}  // namespace ht

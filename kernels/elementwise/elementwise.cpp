#include "kernels/elementwise/elementwise.hpp"

#include "kernels/dispatch.hpp"
#include "runtime/error.hpp"

namespace ht {
namespace {

Plan to_plan(Elementwise op, const Stream& stream) {
  const bool is_raw_copy = op.formula == Formula::copy && op.inputs[0].dtype == op.output.dtype;
  if (!is_raw_copy) require_float(op.output);
  for (View& input : op.inputs) {
    if (!is_raw_copy) require_float(input);
    input = input.broadcast_to(op.output.dims(), op.output.name);
  }
  return plan_on(stream, std::move(op));
}

Plan plan_transfer(const ht_tensor* x, const ht_tensor* y, Operands::Addresses addresses,
                   const Stream& stream) {
  const auto checked = [&](const ht_tensor* tensor, const char* name) {
    Operands operands(is_on_host(tensor) ? ht_device{HT_DEVICE_CPU, 0} : stream.device(),
                      addresses);
    const View view = operands.input(tensor, name);
    operands.check_memory();
    return view;
  };
  const View from = checked(x, "x"), to = checked(y, "y");
  require_same_shape(to, from);
  if (from.dtype != to.dtype || !from.is_dense() || !to.is_dense())
    refuse("x is ", from.is_dense() ? "" : "not ", "dense ", name_of(from.dtype), " and y is ",
           to.is_dense() ? "" : "not ", "dense ", name_of(to.dtype), ", but between the CPU and a ",
           "GPU both must be dense and of one dtype; rearrange them with a second copy");
  return Plan([=, gpu = stream.gpu()](std::byte*) {
    gpu_backend().copy(gpu, to.data, from.data, to.elements() * size_of(to.dtype));
  });
}

void require_doubled(const View& large, const View& small) {
  require_rank(small, 4, "[N,H,W,C]");
  require_shape(large, {small.shape[0], 2 * small.shape[1], 2 * small.shape[2], small.shape[3]},
                "[N,2H,2W,C]");
}

// Splits dimension `dim` into pairs: [size / 2, 2], or [size, 2] with each element repeated.
View in_pairs(View view, int dim, bool repeats) {
  for (int later = view.rank++; later > dim; --later) {
    view.shape[later] = view.shape[later - 1];
    view.strides[later] = view.strides[later - 1];
  }
  view.shape[dim + 1] = 2;
  if (repeats) view.strides[dim + 1] = 0;
  return repeats ? view : view.sliced(dim, 0, view.shape[dim] / 2, 2);
}

Plan plan_glu(ht_activation activation, Formula with_silu, Formula with_gelu, Elementwise op,
              const Stream& stream) {
  require_range("activation", activation, HT_ACTIVATION_SILU, HT_ACTIVATION_GELU);
  op.formula = activation == HT_ACTIVATION_SILU ? with_silu : with_gelu;
  for (const View& input : op.inputs) require_same_shape(input, op.output);
  return to_plan(std::move(op), stream);
}

}  // namespace

Elementwise upsampling(const View& small, const View& large) {
  return {Formula::copy,
          {in_pairs(in_pairs(small, 2, true), 1, true)},
          in_pairs(in_pairs(large, 2, false), 1, false)};
}

Elementwise upsampling_backward(const View& large, const View& small) {
  Elementwise op{Formula::sum, {}, small};
  for (int corner = 0; corner < 4; ++corner)
    op.inputs.push_back(
        large.sliced(1, corner / 2, small.shape[1], 2).sliced(2, corner % 2, small.shape[2], 2));
  return op;
}

Plan plan_copy(const ht_tensor* x, const ht_tensor* y, Operands& operands, const Stream& stream) {
  if (stream.is_gpu() && is_on_host(x) != is_on_host(y))
    return plan_transfer(x, y, operands.addresses(), stream);
  const View from = operands.input(x, "x");
  return to_plan({Formula::copy, {from}, operands.output(y, "y", {from})}, stream);
}

Plan plan_fill(float value, const ht_tensor* y, Operands& operands, const Stream& stream) {
  return to_plan({Formula::fill, {}, operands.output(y, "y"), value}, stream);
}

Plan plan_add(const ht_tensor* a, const ht_tensor* b, const ht_tensor* y, Operands& operands,
              const Stream& stream) {
  const View first = operands.input(a, "a");
  const View second = operands.input(b, "b");
  return to_plan({Formula::sum, {first, second}, operands.output(y, "y", {first, second})}, stream);
}

Plan plan_mix(const ht_tensor* alpha, const ht_tensor* a, const ht_tensor* beta, const ht_tensor* b,
              const ht_tensor* y, Operands& operands, const Stream& stream) {
  const std::initializer_list<View> inputs = {operands.input(alpha, "alpha"),
                                              operands.input(a, "a"), operands.input(beta, "beta"),
                                              operands.input(b, "b")};
  return to_plan({Formula::mix, inputs, operands.output(y, "y", inputs)}, stream);
}

Plan plan_clamp(const ht_tensor* x, float low, float high, const ht_tensor* y, Operands& operands,
                const Stream& stream) {
  if (!(low <= high))
    refuse("low is ", low, " and high is ", high, ", but low must not exceed high");
  const View from = operands.input(x, "x");
  return to_plan({Formula::clamp, {from}, operands.output(y, "y", {from}), low, high}, stream);
}

Plan plan_silu_forward(const ht_tensor* x, const ht_tensor* y, Operands& operands,
                       const Stream& stream) {
  const View from = operands.input(x, "x");
  return to_plan({Formula::silu, {from}, operands.output(y, "y", {from})}, stream);
}

Plan plan_silu_backward(const ht_tensor* x, const ht_tensor* dy, const ht_tensor* dx,
                        Operands& operands, const Stream& stream) {
  const std::initializer_list<View> inputs = {operands.input(x, "x"), operands.input(dy, "dy")};
  return to_plan({Formula::silu_backward, inputs, operands.output(dx, "dx", inputs)}, stream);
}

Plan plan_upsample2x_forward(const ht_tensor* x, const ht_tensor* y, Operands& operands,
                             const Stream& stream) {
  const View small = operands.input(x, "x");
  const View large = operands.output(y, "y");
  require_doubled(large, small);
  return to_plan(upsampling(small, large), stream);
}

Plan plan_upsample2x_backward(const ht_tensor* dy, const ht_tensor* dx, Operands& operands,
                              const Stream& stream) {
  const View large = operands.input(dy, "dy");
  const View small = operands.output(dx, "dx");
  require_doubled(large, small);
  return to_plan(upsampling_backward(large, small), stream);
}

Plan plan_glu_forward(const ht_glu_forward_args& args, Operands& operands, const Stream& stream) {
  return plan_glu(args.activation, Formula::swiglu, Formula::geglu,
                  {.inputs = {operands.input(args.x, "x"), operands.input(args.gate, "gate")},
                   .output = operands.output(args.y, "y")},
                  stream);
}

Plan plan_glu_backward(const ht_glu_backward_args& args, Operands& operands, const Stream& stream) {
  return plan_glu(args.activation, Formula::swiglu_backward, Formula::geglu_backward,
                  {.inputs = {operands.input(args.x, "x"), operands.input(args.gate, "gate"),
                              operands.input(args.dy, "dy"), operands.output(args.dgate, "dgate")},
                   .output = operands.output(args.dx, "dx")},
                  stream);
}

}  // namespace ht

#include "kernels/adamw/adamw.hpp"

#include <cmath>

#include "kernels/dispatch.hpp"
#include "runtime/error.hpp"

namespace ht {
namespace {

void require_below(const char* name, double value, double limit) {
  if (!(value >= 0 && value < limit))
    refuse(name, " is ", value, ", but must be at least 0 and less than ", limit);
}

// Each parameter is checked by itself: comparing thousands of them pairwise would cost more than
// the update.
AdamW::Tensors check_tensors(ht_adamw_tensors given, ht_device device) {
  Operands operands(device);
  const auto if_there = [](const ht_tensor& tensor) {
    return tensor.dtype != 0 ? &tensor : nullptr;
  };
  // Each element is read and written once, so a copy to the device would gain nothing.
  for (ht_tensor* state :
       {&given.parameter, &given.first_moment, &given.second_moment, &given.average})
    if (state->device.type == HT_DEVICE_CUDA_HOST) state->device = device;
  const AdamW::Tensors tensors{operands.output(&given.parameter, "parameter"),
                               operands.input(&given.gradient, "gradient"),
                               operands.output(&given.first_moment, "first_moment"),
                               operands.output(&given.second_moment, "second_moment"),
                               operands.optional_output(if_there(given.average), "average"),
                               operands.optional_output(if_there(given.copy), "copy")};
  require_rank(tensors.parameter, 1, "[E]");
  require_float(tensors.parameter);
  for (const View& view : {tensors.gradient, tensors.copy}) {
    require_float(view);
    require_same_shape(view, tensors.parameter);
  }
  for (const View& view : {tensors.first_moment, tensors.second_moment, tensors.average}) {
    require_same_shape(view, tensors.parameter);
    require_dtype(view, DType::f32);
  }
  operands.check_memory();
  return tensors;
}

}  // namespace

Plan plan_adamw(const ht_adamw_args& args, Operands& operands, const Stream& stream) {
  AdamW op{.rate = operands.input(args.rate, "rate"),
           .step = operands.input(args.step, "step"),
           .gradient_scale = operands.optional_input(args.gradient_scale, "gradient_scale"),
           .gradient_norm = operands.optional_input(args.gradient_norm, "gradient_norm"),
           .average_decay = operands.optional_input(args.average_decay, "average_decay"),
           .settings = {args.beta1, args.beta2, args.eps == 0 ? 1e-8 : args.eps, args.weight_decay,
                        args.max_norm}};
  for (const View& scalar : {op.rate, op.gradient_scale, op.gradient_norm, op.average_decay})
    require_scalar(scalar, DType::f32);
  require_scalar(op.step, DType::i64);
  require_below("beta1", args.beta1, 1);
  require_below("beta2", args.beta2, 1);
  require_below("eps", args.eps, INFINITY);
  require_below("weight_decay", args.weight_decay, INFINITY);
  require_below("max_norm", args.max_norm, INFINITY);
  if (args.max_norm > 0 && !op.gradient_norm)
    refuse("max_norm is ", args.max_norm, ", but gradient_norm is null; clipping needs both");
  require_range("count", args.count, 0, INT32_MAX);
  if (args.count > 0 && args.tensors == nullptr)
    refuse("count is ", args.count, ", but tensors is null");

  for (int32_t i = 0; i < args.count; ++i) {
    try {
      op.tensors.push_back(check_tensors(args.tensors[i], stream.device()));
      if (op.tensors.back().average && !op.average_decay)
        refuse("average is given, but average_decay is null; an average needs both");
    } catch (const Error& error) {
      fail(error.status(), "in tensors[", i, "], ", error.what());
    }
  }
  return plan_on(stream, std::move(op));
}

}  // namespace ht

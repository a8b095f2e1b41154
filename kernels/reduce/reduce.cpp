#include "kernels/reduce/reduce.hpp"

#include "kernels/dispatch.hpp"
#include "runtime/error.hpp"

namespace ht {

Plan plan_channel_sums(const ht_channel_sums_args& args, Operands& operands, const Stream& stream) {
  const ChannelSums op{operands.input(args.x, "x"),
                       operands.optional_output(args.per_sample, "per_sample"),
                       operands.optional_output(args.total, "total")};
  require_rank(op.x, 4, "[N,H,W,C]");
  require_shape(op.per_sample, {op.x.shape[0], op.x.shape[3]}, "[N,C]");
  require_shape(op.total, {op.x.shape[3]}, "[C]");
  for (const View& view : {op.x, op.per_sample, op.total}) require_float(view);
  return plan_on(stream, op);
}

Plan plan_mse_loss(const ht_tensor* prediction, const ht_tensor* target, const ht_tensor* losses,
                   const ht_tensor* dprediction, Operands& operands, const Stream& stream) {
  const MseLoss op{operands.input(prediction, "prediction"), operands.input(target, "target"),
                   operands.output(losses, "losses"),
                   operands.optional_output(dprediction, "dprediction")};
  require_rank(op.prediction, 2, "[N,E]");
  if (op.prediction.shape[1] == 0)
    refuse("prediction is ", op.prediction.dims(), ", but a mean needs at least one element");
  require_same_shape(op.target, op.prediction);
  require_same_shape(op.dprediction, op.prediction);
  require_shape(op.losses, {op.prediction.shape[0]}, "[N]");
  for (const View& view : {op.prediction, op.target, op.losses, op.dprediction})
    require_float(view);
  return plan_on(stream, op);
}

}  // namespace ht

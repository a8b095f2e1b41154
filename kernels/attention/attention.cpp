#include "kernels/attention/attention.hpp"

#include <cmath>

#include "kernels/dispatch.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {
namespace {

template <class Args>
Attention check(const Args& args, Operands& operands, const View& out, const View& lse) {
  Attention op{read_optional_struct(args.desc, "desc"),
               operands.input(args.q, "q"),
               operands.input(args.k, "k"),
               operands.input(args.v, "v"),
               operands.optional_input(args.mask, "mask"),
               out,
               lse};
  require_rank(op.q, 4, "[B,H,Lq,D]");
  require_rank(op.k, 4, "[B,H,Lk,D]");
  require_rank(op.v, 4, "[B,H,Lk,Dv]");
  const int64_t batch = op.q.shape[0];
  const int64_t heads = op.q.shape[1];
  require_shape(op.k, {batch, heads, op.keys(), op.q.shape[3]}, "[B,H,Lk,D]");
  require_shape(op.v, {batch, heads, op.keys(), op.value_dim()}, "[B,H,Lk,Dv]");
  require_shape(out, {batch, heads, op.queries(), op.value_dim()}, "[B,H,Lq,Dv]");
  require_shape(lse, {batch, heads, op.queries()}, "[B,H,Lq]");
  require_range("q's head dim", op.key_dim(), 1, INT32_MAX);
  require_range("v's head dim", op.value_dim(), 1, INT32_MAX);
  require_float(op.q);
  for (const View& view : {op.k, op.v, out}) require_same_dtype(view, op.q);
  require_dtype(lse, DType::f32);

  if (op.mask && op.mask.dtype != DType::boolean && op.mask.dtype != DType::f32 &&
      op.mask.dtype != op.q.dtype)
    refuse("mask is ", name_of(op.mask.dtype), ", but must be bool, fp32 or have the dtype of q, ",
           name_of(op.q.dtype), "; convert it");
  const int64_t scores[] = {batch, heads, op.queries(), op.keys()};
  op.masks_by_query = op.mask.rank >= 2 && op.mask.shape[op.mask.rank - 2] > 1;
  op.mask = op.mask.broadcast_to(scores, "[B,H,Lq,Lk]");

  if (!std::isfinite(op.desc.scale)) refuse("scale is ", op.desc.scale, ", but must be finite");
  if (op.desc.scale == 0) op.desc.scale = static_cast<float>(1 / std::sqrt(op.key_dim()));
  op.desc.causal_offset = std::clamp(op.desc.causal_offset, -op.queries(), op.keys());
  return op;
}

}  // namespace

Plan plan_attention_forward(const ht_attention_forward_args& args, Operands& operands,
                            const Stream& stream) {
  const View out = operands.output(args.out, "out");
  const View lse = operands.optional_output(args.lse, "lse");
  return plan_on(stream, check(args, operands, out, lse));
}

Plan plan_attention_backward(const ht_attention_backward_args& args, Operands& operands,
                             const Stream& stream) {
  const View out = operands.input(args.out, "out");
  const View lse = operands.input(args.lse, "lse");
  const AttentionBackward op{check(args, operands, out, lse), operands.input(args.dout, "dout"),
                             operands.output(args.dq, "dq"), operands.output(args.dk, "dk"),
                             operands.output(args.dv, "dv")};
  for (const auto& [gradient, value] : {std::pair{op.dout, out},
                                        {op.dq, op.forward.q},
                                        {op.dk, op.forward.k},
                                        {op.dv, op.forward.v}}) {
    require_same_shape(gradient, value);
    require_same_dtype(gradient, value);
  }
  return plan_on(stream, op);
}

}  // namespace ht

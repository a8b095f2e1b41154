#include "kernels/linear_attention/linear_attention.hpp"

#include "kernels/dispatch.hpp"
#include "runtime/error.hpp"

namespace ht {
namespace {

constexpr int64_t kWidestHead = 64;

// `result` is out or its gradient.
Plan checked_plan(LinearAttention op, const View& result, const Stream& stream) {
  op.eps = positive_or("eps", op.eps, 1e-15F);
  require_rank(op.q, 4, "[B,H,Lq,D]");
  require_rank(op.k, 4, "[B,H,Lk,D]");
  require_rank(op.v, 4, "[B,H,Lk,Dv]");
  const int64_t batch = op.q.shape[0], heads = op.q.shape[1];
  require_shape(op.k, {batch, heads, op.k.shape[2], op.dim()}, "[B,H,Lk,D]");
  require_shape(op.v, {batch, heads, op.k.shape[2], op.value_dim()}, "[B,H,Lk,Dv]");
  require_shape(result, {batch, heads, op.q.shape[2], op.value_dim()}, "[B,H,Lq,Dv]");
  require_shape(op.state, {batch, heads, op.dim(), op.value_dim() + 1}, "[B,H,D,Dv+1]");
  require_dtype(op.state, DType::f32);
  require_range("q's head dim", op.dim(), 1, kWidestHead);
  require_range("v's head dim", op.value_dim(), 1, kWidestHead);
  require_same_shape(op.dq, op.q);
  require_same_shape(op.dk, op.k);
  require_same_shape(op.dv, op.v);
  for (const View& view : {op.q, op.k, op.v, result, op.dq, op.dk, op.dv}) require_float(view);
  return plan_on(stream, op);
}

}  // namespace

Plan plan_linear_attention_forward(const ht_linear_attention_forward_args& args, Operands& operands,
                                   const Stream& stream) {
  const LinearAttention op{args.eps,
                           operands.input(args.q, "q"),
                           operands.input(args.k, "k"),
                           operands.input(args.v, "v"),
                           operands.output(args.state, "state"),
                           operands.output(args.out, "out")};
  return checked_plan(op, op.out, stream);
}

Plan plan_linear_attention_backward(const ht_linear_attention_backward_args& args,
                                    Operands& operands, const Stream& stream) {
  const LinearAttention op{args.eps,
                           operands.input(args.q, "q"),
                           operands.input(args.k, "k"),
                           operands.input(args.v, "v"),
                           operands.input(args.state, "state"),
                           {},
                           operands.input(args.dout, "dout"),
                           operands.output(args.dq, "dq"),
                           operands.output(args.dk, "dk"),
                           operands.output(args.dv, "dv")};
  return checked_plan(op, op.dout, stream);
}

}  // namespace ht

#pragma once

#include "halotile/linear_attention.h"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_linear_attention_forward(const ht_linear_attention_forward_args& args, Operands& operands,
                                   const Stream& stream);
Plan plan_linear_attention_backward(const ht_linear_attention_backward_args& args,
                                    Operands& operands, const Stream& stream);

// With g = [dout, -dot(dout, out)] / (the last of o + eps), the gradient of o:
//   dq = (q > 0) * state g             dstate = sum over i of relu(q[i]) * transpose(g[i])
//   dk = (k > 0) * dstate [v, 1]       dv = all but the last of transpose(dstate) * relu(k)
struct LinearAttention {
  float eps;
  View q, k, v, state;
  View out;
  View dout, dq, dk, dv;  // in place of out, for backward

  // A sequence in pieces takes the two sides apart, and adds up the pieces' states in between.
  // The side that comes second reads state, or dstate, and the first writes it.
  enum class Sides { both, keys, queries } sides = Sides::both;
  View dstate;  // only for one side of backward

  bool is_backward() const { return dout || dstate; }
  bool takes_keys() const { return sides != Sides::queries; }
  bool takes_queries() const { return sides != Sides::keys; }

  int64_t heads() const { return q.shape[0] * q.shape[1]; }
  int64_t dim() const { return q.shape[3]; }
  int64_t value_dim() const { return v.shape[3]; }
};
Plan plan_on_cpu(const LinearAttention& op, Cpu cpu);

}  // namespace ht

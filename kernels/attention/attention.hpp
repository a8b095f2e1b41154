#pragma once

#include "halotile/attention.h"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_attention_forward(const ht_attention_forward_args& args, Operands& operands,
                            const Stream& stream);
Plan plan_attention_backward(const ht_attention_backward_args& args, Operands& operands,
                             const Stream& stream);

struct Attention {
  ht_attention_desc desc;  // with the scale filled in
  View q, k, v;
  View mask;  // broadcast to [B,H,Lq,Lk]
  View out, lse;
  bool masks_by_query = false;  // by the mask's shape, since its strides must change no bit

  int64_t queries() const { return q.shape[2]; }
  int64_t keys() const { return k.shape[2]; }
  int64_t key_dim() const { return k.shape[3]; }
  int64_t value_dim() const { return v.shape[3]; }
  double multiply_adds() const {
    return static_cast<double>(q.elements() + out.elements()) * static_cast<double>(keys());
  }
};
Plan plan_on_cpu(const Attention& op, Cpu cpu);

struct AttentionBackward {
  Attention forward;
  View dout, dq, dk, dv;
  // A backend may leave out the gradients that are not wanted, or write them all the same.
  bool wants_dq = true, wants_dk_and_dv = true;
};
Plan plan_on_cpu(const AttentionBackward& op, Cpu cpu);

}  // namespace ht

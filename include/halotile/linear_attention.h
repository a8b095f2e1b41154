/* ReLU linear attention, whose cost grows with the length and not with its square.
 *
 *   state  = sum over j of relu(k[j]) * transpose([v[j], 1])
 *   o[i]   = transpose(state) * relu(q[i])
 *   out[i] = all but the last of o[i], over (the last + eps)
 *
 * q is [B,H,Lq,D], k is [B,H,Lk,D], v is [B,H,Lk,Dv] and out is [B,H,Lq,Dv], each of its own
 * float dtype. state is [B,H,D,Dv+1] in fp32. D and Dv are from 1 to 64. */
#ifndef HALOTILE_LINEAR_ATTENTION_H
#define HALOTILE_LINEAR_ATTENTION_H

#include "halotile/stream.h"

typedef struct ht_linear_attention_forward_args {
  uint32_t struct_size;
  float eps; /* default: 1e-15 */
  const ht_tensor *q, *k, *v;
  const ht_tensor *out, *state; /* outputs */
} ht_linear_attention_forward_args;

HT_API ht_status ht_linear_attention_forward_workspace(const ht_linear_attention_forward_args* args,
                                                       const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_linear_attention_forward(const ht_linear_attention_forward_args* args,
                                             ht_workspace workspace, ht_stream* stream);

typedef struct ht_linear_attention_backward_args {
  uint32_t struct_size;
  float eps;
  const ht_tensor *q, *k, *v, *state; /* as forward had and left them */
  const ht_tensor* dout;
  const ht_tensor *dq, *dk, *dv; /* outputs, overwritten */
} ht_linear_attention_backward_args;

HT_API ht_status ht_linear_attention_backward_workspace(
    const ht_linear_attention_backward_args* args, const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_linear_attention_backward(const ht_linear_attention_backward_args* args,
                                              ht_workspace workspace, ht_stream* stream);

#endif

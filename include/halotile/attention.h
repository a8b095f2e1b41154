/* Fused attention. The score matrix is never stored.
 *
 *   s[i,j] = scale * dot(q[i], k[j]) + mask[i,j]
 *   lse[i] = log(sum over j of exp(s[i,j]))           natural logarithm
 *   out[i] = sum over j of exp(s[i,j] - lse[i]) * v[j]
 *
 * q is [B,H,Lq,D], k is [B,H,Lk,D], v is [B,H,Lk,Dv] and out is [B,H,Lq,Dv], of one
 * float dtype. lse is [B,H,Lq] in fp32. D and Dv are 1 or more.
 *
 * A query that sees no key gets out = 0, lse = -inf and dq = 0, and adds nothing to dk
 * or dv. Hide keys with false or -inf: a query whose every score is offset by a huge
 * finite number loses its lse to rounding, and with it the accuracy of its gradients. */
#ifndef HALOTILE_ATTENTION_H
#define HALOTILE_ATTENTION_H

#include "halotile/stream.h"

typedef struct ht_attention_desc {
  uint32_t struct_size;
  float scale;    /* default: 1 / sqrt(D) */
  int32_t causal; /* if not 0, query i sees key j only when j <= i + causal_offset */
  /* For pieces of a sequence: the first query's position minus the first key's. */
  int64_t causal_offset;
} ht_attention_desc;

typedef struct ht_attention_forward_args {
  uint32_t struct_size;
  const ht_attention_desc* desc; /* optional */
  const ht_tensor *q, *k, *v;
  /* Optional; broadcasts to [B,H,Lq,Lk]. Bool, where true means "attend"; or added to
   * the scores, in fp32 or q's dtype. On Hopper, one whose Lq is 1 takes a faster kernel, with
   * other last bits; so a piece of a mask that has a row a query needs two queries or more. */
  const ht_tensor* mask;
  const ht_tensor* out;
  const ht_tensor* lse; /* optional output, which backward needs */
} ht_attention_forward_args;

HT_API ht_status ht_attention_forward_workspace(const ht_attention_forward_args* args,
                                                const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_attention_forward(const ht_attention_forward_args* args, ht_workspace workspace,
                                      ht_stream* stream);

/* The mask is a constant: it gets no gradient. */
typedef struct ht_attention_backward_args {
  uint32_t struct_size;
  const ht_attention_desc* desc;                 /* optional */
  const ht_tensor *q, *k, *v, *mask, *out, *lse; /* as forward had and left them */
  const ht_tensor* dout;
  const ht_tensor *dq, *dk, *dv; /* all required, like their inputs; overwritten */
} ht_attention_backward_args;

HT_API ht_status ht_attention_backward_workspace(const ht_attention_backward_args* args,
                                                 const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_attention_backward(const ht_attention_backward_args* args,
                                       ht_workspace workspace, ht_stream* stream);

#endif

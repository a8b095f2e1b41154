/* LayerNorm and RMSNorm, with what a transformer does just before and after them:
 *
 *   sum = x + gate[b] * branch                       a gated residual
 *   n   = (sum - mean) * rstd                        over a row; RMSNorm's mean is 0
 *   z   = (n * weight + bias) * (1 + scale[b]) + shift[b]        adaLN
 *   y[c] = z[c] * cos[c] + (c is even ? -z[c+1] : z[c-1]) * sin[c]     RoPE
 *
 * x, branch, sum, y and their gradients are [B,L,C]; gate, scale and shift are [B,C]; weight
 * and bias are [C]. Each tensor has its own float dtype, and sum is normalised as it was
 * rounded. All but x and y are optional, but a branch and sum come together, as do cos and
 * sin, and a gate needs a branch.
 *
 * cos and sin are [P,R], where P divides L, and R is even and divides C. Row l takes their
 * row l / (L/P), repeated along it. So heads may lie side by side in a row, or each be one.
 * stats is [B,L,2] in fp32, holding mean and rstd. */
#ifndef HALOTILE_LAYER_NORM_H
#define HALOTILE_LAYER_NORM_H

#include "halotile/stream.h"

typedef struct ht_layer_norm_desc {
  uint32_t struct_size;
  int32_t rms; /* if not 0, RMSNorm */
  float eps;   /* default: 1e-5 */
} ht_layer_norm_desc;

typedef struct ht_layer_norm_forward_args {
  uint32_t struct_size;
  const ht_layer_norm_desc* desc; /* optional */
  const ht_tensor *x, *branch, *gate, *weight, *bias, *scale, *shift, *cos, *sin;
  const ht_tensor *sum, *y, *stats; /* outputs; backward needs stats */
} ht_layer_norm_forward_args;

HT_API ht_status ht_layer_norm_forward_workspace(const ht_layer_norm_forward_args* args,
                                                 const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_layer_norm_forward(const ht_layer_norm_forward_args* args,
                                       ht_workspace workspace, ht_stream* stream);

/* Each gradient is optional, and is overwritten. cos and sin get none. */
typedef struct ht_layer_norm_backward_args {
  uint32_t struct_size;
  const ht_layer_norm_desc* desc; /* optional */
  const ht_tensor* x;             /* what was normalised: forward's sum, if it had one */
  const ht_tensor* branch;        /* needed only for dgate */
  const ht_tensor *gate, *weight, *bias, *scale, *cos, *sin; /* if forward had them */
  const ht_tensor* stats;
  const ht_tensor* dy;
  const ht_tensor* dsum; /* optional: what reaches the sum, or x, by other ways */
  const ht_tensor *dx, *dbranch, *dgate, *dweight, *dbias, *dscale, *dshift;
} ht_layer_norm_backward_args;

HT_API ht_status ht_layer_norm_backward_workspace(const ht_layer_norm_backward_args* args,
                                                  const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_layer_norm_backward(const ht_layer_norm_backward_args* args,
                                        ht_workspace workspace, ht_stream* stream);

#endif

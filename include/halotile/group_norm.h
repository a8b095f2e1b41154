/* GroupNorm with a fused activation.
 *
 *   y[n,h,w,c] = activation((x[n,h,w,c] - mean[n,g]) * rstd[n,g] * weight[c] + bias[c])
 *
 * where g = c / (C/groups), and mean and rstd = 1 / sqrt(variance + eps) are taken over a
 * sample's group. x, y and their gradients are [N,H,W,C], of one float dtype. weight and
 * bias are optional, [C]; they and their gradients have that dtype or fp32.
 * stats is [N,groups,2] in fp32, holding mean and rstd. */
#ifndef HALOTILE_GROUP_NORM_H
#define HALOTILE_GROUP_NORM_H

#include "halotile/elementwise.h"

typedef struct ht_group_norm_desc {
  uint32_t struct_size;
  int32_t groups;           /* required; divides C */
  float eps;                /* default: 1e-5 */
  ht_activation activation; /* none or SiLU */
} ht_group_norm_desc;

typedef struct ht_group_norm_forward_args {
  uint32_t struct_size;
  const ht_group_norm_desc* desc;
  const ht_tensor *x, *weight, *bias;
  const ht_tensor* y;     /* may be x itself */
  const ht_tensor* stats; /* an output of forward, an input of apply */
} ht_group_norm_forward_args;

HT_API ht_status ht_group_norm_forward_workspace(const ht_group_norm_forward_args* args,
                                                 const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_group_norm_forward(const ht_group_norm_forward_args* args,
                                       ht_workspace workspace, ht_stream* stream);

/* Forward in three steps, for an image in bands of rows: row statistics of each band, one
 * merge over all rows, then apply on each band. This gives forward's bits.
 *
 * row_stats is [N,H,groups,2] in fp32: the mean of a group within one row, and the sum of
 * squared distances from that mean. row_elements is W * C / groups. */
HT_API ht_status ht_group_norm_row_stats(const ht_group_norm_desc* desc, const ht_tensor* x,
                                         const ht_tensor* row_stats, ht_stream* stream);
HT_API ht_status ht_group_norm_merge_stats(const ht_group_norm_desc* desc,
                                           const ht_tensor* row_stats, int64_t row_elements,
                                           const ht_tensor* stats, ht_stream* stream);
HT_API ht_status ht_group_norm_apply_workspace(const ht_group_norm_forward_args* args,
                                               const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_group_norm_apply(const ht_group_norm_forward_args* args, ht_workspace workspace,
                                     ht_stream* stream);

/* Each output is optional, and is overwritten.
 *
 * An image in bands takes two calls a band. The first asks for sums and, if wanted, the
 * band's part of dweight and dbias. The second asks for dx, and passes the total of all
 * bands' sums as whole_sums, with the image's whole_height. */
typedef struct ht_group_norm_backward_args {
  uint32_t struct_size;
  const ht_group_norm_desc* desc;
  const ht_tensor *x, *weight, *bias, *stats; /* as forward had and left them */
  const ht_tensor* dy;
  const ht_tensor* dx_residual; /* optional, added to dx; may be dx itself */
  const ht_tensor* dx;          /* may be dy itself */
  const ht_tensor *dweight, *dbias;
  const ht_tensor* sums;       /* [N,C,2] in fp32: each sample's part of dbias and dweight */
  const ht_tensor* whole_sums; /* an optional input of the same form */
  int64_t whole_height;
} ht_group_norm_backward_args;

HT_API ht_status ht_group_norm_backward_workspace(const ht_group_norm_backward_args* args,
                                                  const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_group_norm_backward(const ht_group_norm_backward_args* args,
                                        ht_workspace workspace, ht_stream* stream);

#endif

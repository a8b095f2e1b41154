/* 3D convolution over video. It is causal with pad_front = D - 1 and no pad_back.
 *
 *   y[n,o] = bias + residual[n,o]
 *            + sum over d of conv2d(x[n, o*stride_t + d - pad_front], weight[:,d])
 *
 * x is [N,T,H,W,C], weight is [K,D,R,S,C] and y and residual are [N,O,P,Q,K], of one float
 * dtype, with O = (T + pad_front + pad_back - D) / stride_t + 1. Frames outside x are zero. bias is
 * [K]; it, its gradient and dweight have that dtype or fp32. */
#ifndef HALOTILE_CONV3D_H
#define HALOTILE_CONV3D_H

#include "halotile/conv.h"

typedef struct ht_conv3d_desc {
  uint32_t struct_size;
  int32_t stride_t; /* default: 1 */
  int32_t pad_front, pad_back;
  const ht_conv2d_desc* frame; /* optional; only its strides, pads and algorithm may be set */
} ht_conv3d_desc;

typedef struct ht_conv3d_forward_args {
  uint32_t struct_size;
  const ht_conv3d_desc* desc; /* optional */
  const ht_tensor *x, *weight;
  const ht_tensor* bias;     /* optional */
  const ht_tensor* residual; /* optional; may be y itself */
  const ht_tensor* y;
} ht_conv3d_forward_args;

HT_API ht_status ht_conv3d_forward_workspace(const ht_conv3d_forward_args* args,
                                             const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_conv3d_forward(const ht_conv3d_forward_args* args, ht_workspace workspace,
                                   ht_stream* stream);

/* Each gradient is optional, and is overwritten. */
typedef struct ht_conv3d_backward_args {
  uint32_t struct_size;
  const ht_conv3d_desc* desc; /* optional */
  const ht_tensor *x, *weight, *dy;
  const ht_tensor *dx, *dweight, *dbias;
} ht_conv3d_backward_args;

HT_API ht_status ht_conv3d_backward_workspace(const ht_conv3d_backward_args* args,
                                              const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_conv3d_backward(const ht_conv3d_backward_args* args, ht_workspace workspace,
                                    ht_stream* stream);

#endif

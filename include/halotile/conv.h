/* 2D convolution.
 *
 *   y[n,p,q,k] = bias[k] + sample_bias[n,k] + residual[n,p,q,k] + sum over r,s,c of
 *       x[n, p*stride_h + r - pad_top, q*stride_w + s - pad_left, g*C/groups + c]
 *       * weight[k,r,s,c]                                    where g = k / (K/groups)
 *
 * x is [N,H,W,C], weight is [K,R,S,C/groups], and y and residual are [N,P,Q,K], of one float
 * dtype, with P = (H + pad_top + pad_bottom - R) / stride_h + 1 and Q likewise. Reads
 * outside x give zero. Biases, their gradients and dweight have that dtype or fp32. */
#ifndef HALOTILE_CONV_H
#define HALOTILE_CONV_H

#include "halotile/elementwise.h"

typedef int32_t ht_conv_algorithm;
enum {
  /* The fastest for the layer, the whole image's size and the device. May be Winograd's,
   * in which a value that is not finite spoils whole 4x4 tiles of the output. */
  HT_CONV_AUTO = 0,
  HT_CONV_DIRECT = 1 /* only the products in the formula */
};

typedef struct ht_conv2d_desc {
  uint32_t struct_size;
  int32_t stride_h, stride_w; /* up to 1024; default: 1 */
  int32_t pad_top, pad_bottom, pad_left, pad_right;
  int32_t groups; /* default: 1 */
  ht_conv_algorithm algorithm;
  /* To compute a band of rows, set whole_height to the whole input's H and keep the
   * whole image's padding. x then holds the input's rows from x_first_row on, at least
   * those that ht_conv2d_input_rows() names, and y the output's from y_first_row on.
   * The band has the bits of the same rows of the whole output. */
  int64_t whole_height, x_first_row, y_first_row;
  /* One of these two may be applied to x first; backward then needs only x, and gives its dx.
   * If upsample is not 0, x is doubled in height and width, by nearest neighbours. That
   * takes a 3x3 kernel with strides, pads and groups of 1, and no band. */
  int32_t upsample;
  ht_activation input_activation; /* none or SiLU */
  /* If not 0, a tuning may hand the call to cuDNN; see tuning.h. That is repeatable, but its bits
   * depend on the batch and the rows, and it rounds before the biases and the residual are added.
   * Ignored for a band, and for a 3D convolution. */
  int32_t allow_vendor;
} ht_conv2d_desc;

/* The input rows, halo included, that y_rows output rows from desc->y_first_row on need.
 * desc->whole_height must be set; desc->x_first_row and weight's data are ignored. */
HT_API ht_status ht_conv2d_input_rows(const ht_conv2d_desc* desc, const ht_tensor* weight,
                                      int64_t y_rows, const ht_stream* stream, int64_t* x_first_row,
                                      int64_t* x_rows);

typedef struct ht_conv2d_forward_args {
  uint32_t struct_size;
  const ht_conv2d_desc* desc; /* optional */
  const ht_tensor *x, *weight;
  const ht_tensor* bias;        /* optional, [K] */
  const ht_tensor* sample_bias; /* optional, [N,K]: a UNet's time embedding */
  const ht_tensor* residual;    /* optional; may be y itself */
  const ht_tensor* y;
} ht_conv2d_forward_args;

HT_API ht_status ht_conv2d_forward_workspace(const ht_conv2d_forward_args* args,
                                             const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_conv2d_forward(const ht_conv2d_forward_args* args, ht_workspace workspace,
                                   ht_stream* stream);

/* Each gradient is optional, and is overwritten. The residual's gradient is dy itself.
 * For a band, they hold what that band of dy contributes: dx covers x's rows, halo
 * included, and adding up the bands gives the whole gradient, to rounding. */
typedef struct ht_conv2d_backward_args {
  uint32_t struct_size;
  const ht_conv2d_desc* desc; /* optional */
  const ht_tensor *x, *weight, *dy;
  const ht_tensor* dx_residual; /* optional, added to dx; may be dx itself */
  const ht_tensor *dx, *dweight, *dbias, *dsample_bias;
} ht_conv2d_backward_args;

HT_API ht_status ht_conv2d_backward_workspace(const ht_conv2d_backward_args* args,
                                              const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_conv2d_backward(const ht_conv2d_backward_args* args, ht_workspace workspace,
                                    ht_stream* stream);

#endif

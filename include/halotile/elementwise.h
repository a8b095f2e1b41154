/* Elementwise ops. Inputs broadcast to the output's shape by NumPy's rule, each tensor may
 * have its own float dtype, and the output may be one of the inputs itself. */
#ifndef HALOTILE_ELEMENTWISE_H
#define HALOTILE_ELEMENTWISE_H

#include "halotile/stream.h"

typedef int32_t ht_activation;
enum { HT_ACTIVATION_NONE = 0, HT_ACTIVATION_SILU = 1, HT_ACTIVATION_GELU = 2 /* with erf */ };

/* y = x. Copies any dtype to itself, and converts between floats, rounding to nearest
 * even. This is also how data enters and leaves a GPU: on its stream, one of the two may be
 * on the CPU, if both are dense and of one shape and dtype. Unless that one is pinned, the
 * call may then wait for the stream. */
HT_API ht_status ht_copy(const ht_tensor* x, const ht_tensor* y, ht_stream* stream);

/* y = value. */
HT_API ht_status ht_fill(float value, const ht_tensor* y, ht_stream* stream);

/* y = a + b. */
HT_API ht_status ht_add(const ht_tensor* a, const ht_tensor* b, const ht_tensor* y,
                        ht_stream* stream);

/* y = alpha * a + beta * b: noising, guidance and a sampler's step. */
HT_API ht_status ht_mix(const ht_tensor* alpha, const ht_tensor* a, const ht_tensor* beta,
                        const ht_tensor* b, const ht_tensor* y, ht_stream* stream);

/* y = x limited to low..high. NaN stays NaN. */
HT_API ht_status ht_clamp(const ht_tensor* x, float low, float high, const ht_tensor* y,
                          ht_stream* stream);

/* y = x * sigmoid(x), and dx = dy times its derivative. */
HT_API ht_status ht_silu_forward(const ht_tensor* x, const ht_tensor* y, ht_stream* stream);
HT_API ht_status ht_silu_backward(const ht_tensor* x, const ht_tensor* dy, const ht_tensor* dx,
                                  ht_stream* stream);

/* y = x * activation(gate): SwiGLU with SiLU, and GEGLU with GELU. activation has no
 * default. All tensors have one shape, and none may be another. */
typedef struct ht_glu_forward_args {
  uint32_t struct_size;
  ht_activation activation;
  const ht_tensor *x, *gate, *y;
} ht_glu_forward_args;

HT_API ht_status ht_glu_forward_workspace(const ht_glu_forward_args* args, const ht_stream* stream,
                                          size_t* bytes);
HT_API ht_status ht_glu_forward(const ht_glu_forward_args* args, ht_workspace workspace,
                                ht_stream* stream);

typedef struct ht_glu_backward_args {
  uint32_t struct_size;
  ht_activation activation;
  const ht_tensor *x, *gate, *dy;
  const ht_tensor *dx, *dgate; /* outputs */
} ht_glu_backward_args;

HT_API ht_status ht_glu_backward_workspace(const ht_glu_backward_args* args,
                                           const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_glu_backward(const ht_glu_backward_args* args, ht_workspace workspace,
                                 ht_stream* stream);

/* Nearest-neighbour upsampling: y[n,h,w,c] = x[n,h/2,w/2,c], from [N,H,W,C] to
 * [N,2H,2W,C]. These two neither broadcast nor work in place. */
HT_API ht_status ht_upsample2x_forward(const ht_tensor* x, const ht_tensor* y, ht_stream* stream);
HT_API ht_status ht_upsample2x_backward(const ht_tensor* dy, const ht_tensor* dx,
                                        ht_stream* stream);

#endif

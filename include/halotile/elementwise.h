/* Elementwise ops. Inputs broadcast to the output's shape by NumPy's rule, each tensor may
 * have its own float dtype, and the output may be one of the inputs itself. */
#ifndef HALOTILE_ELEMENTWISE_H
#define HALOTILE_ELEMENTWISE_H

#include "halotile/stream.h"

/* y = x. Copies any dtype to itself, and converts between floats, rounding to nearest
 * even. This is also how data enters and leaves a GPU: on its stream, one of the two may be
 * on the CPU, if both are dense and of one shape and dtype. */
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

/* Nearest-neighbour upsampling: y[n,h,w,c] = x[n,h/2,w/2,c], from [N,H,W,C] to
 * [N,2H,2W,C]. These two neither broadcast nor work in place. */
HT_API ht_status ht_upsample2x_forward(const ht_tensor* x, const ht_tensor* y, ht_stream* stream);
HT_API ht_status ht_upsample2x_backward(const ht_tensor* dy, const ht_tensor* dx,
                                        ht_stream* stream);

#endif

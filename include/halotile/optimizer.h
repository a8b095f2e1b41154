/* The optimizer. What changes from step to step is read from the device, so that a step
 * never waits for the host. */
#ifndef HALOTILE_OPTIMIZER_H
#define HALOTILE_OPTIMIZER_H

#include "halotile/stream.h"

/* One parameter, or one shard of it: tensors of shape [E]. parameter and gradient are
 * floats; the moments are fp32 and start at zero. On a GPU, the parameter, the moments and the
 * average may stay in pinned host memory (HT_DEVICE_CUDA_HOST). */
typedef struct ht_adamw_tensors {
  ht_tensor parameter, gradient, first_moment, second_moment;
  /* Each is absent if all zero. */
  ht_tensor average; /* fp32: the exponential moving average of the parameter */
  ht_tensor copy;    /* a float: gets the new parameter, such as a master weight in bf16 */
} ht_adamw_tensors;

/* AdamW with clipping, over many tensors in one pass:
 *
 *   g = gradient * gradient_scale * min(1, max_norm / (gradient_norm + 1e-6))
 *   m = beta1 * m + (1 - beta1) * g;   v = beta2 * v + (1 - beta2) * g * g
 *   p = p * (1 - rate * weight_decay)
 *       - rate * (m / (1 - beta1^step)) / (sqrt(v / (1 - beta2^step)) + eps)
 *   average += (1 - average_decay) * (p - average)
 *
 * If gradient_norm is given and is not finite, nothing changes. */
typedef struct ht_adamw_args {
  uint32_t struct_size;
  int32_t count;
  const ht_adamw_tensors* tensors;
  /* Tensors of one element each. */
  const ht_tensor* rate;           /* fp32 */
  const ht_tensor* step;           /* int64, counted from 1 */
  const ht_tensor* gradient_scale; /* fp32, optional */
  const ht_tensor* gradient_norm;  /* fp32, of the scaled gradient; needed for clipping */
  double beta1, beta2;             /* taken as given, 0 included; usually 0.9 and 0.999 */
  double eps;                      /* default: 1e-8 */
  double weight_decay;
  double max_norm;                /* default: no clipping */
  const ht_tensor* average_decay; /* fp32, of one element; needed for averages */
} ht_adamw_args;

HT_API ht_status ht_adamw_step(const ht_adamw_args* args, ht_stream* stream);

#endif

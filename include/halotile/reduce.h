/* Sums and losses. Each tensor may have its own float dtype. */
#ifndef HALOTILE_REDUCE_H
#define HALOTILE_REDUCE_H

#include "halotile/stream.h"

/* The gradient of a bias. Each output is optional. */
typedef struct ht_channel_sums_args {
  uint32_t struct_size;
  const ht_tensor* x;          /* [N,H,W,C] */
  const ht_tensor* per_sample; /* [N,C]: summed over H and W */
  const ht_tensor* total;      /* [C]: summed over N as well */
} ht_channel_sums_args;

HT_API ht_status ht_channel_sums_workspace(const ht_channel_sums_args* args,
                                           const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_channel_sums(const ht_channel_sums_args* args, ht_workspace workspace,
                                 ht_stream* stream);

/* losses[n] = mean over i of (prediction[n,i] - target[n,i])^2, for [N,E] inputs.
 * dprediction, optional and [N,E], gets the gradient of the sum of the losses. */
HT_API ht_status ht_mse_loss(const ht_tensor* prediction, const ht_tensor* target,
                             const ht_tensor* losses, const ht_tensor* dprediction,
                             ht_stream* stream);

#endif

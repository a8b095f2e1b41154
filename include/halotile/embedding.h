/* Embeddings of labels and of timesteps. Each tensor may have its own float dtype. */
#ifndef HALOTILE_EMBEDDING_H
#define HALOTILE_EMBEDDING_H

#include "halotile/stream.h"

/* y[n] = table[indices[n]], with table [V,D], indices [N] in int64 and y [N,D].
 * An index outside the table fails the stream with HT_INVALID_ARGUMENT. */
HT_API ht_status ht_embedding_forward(const ht_tensor* table, const ht_tensor* indices,
                                      const ht_tensor* y, ht_stream* stream);

/* dtable[v] = the sum, in order of n, of dy[n] where indices[n] = v; zero if none. */
HT_API ht_status ht_embedding_backward(const ht_tensor* indices, const ht_tensor* dy,
                                       const ht_tensor* dtable, ht_stream* stream);

typedef struct ht_timestep_embedding_desc {
  uint32_t struct_size;
  int32_t cosines_first; /* diffusers' flip_sin_to_cos */
  float frequency_shift; /* diffusers' freq_shift; less than D / 2 */
  float max_period;      /* default: 10000 */
} ht_timestep_embedding_desc;

/* Row n of y [N,D] holds the sines, then the cosines, of
 *   timesteps[n] * max_period ^ (-i / (D/2 - frequency_shift))   for i below D/2,
 * then a zero if D is odd. timesteps is [N] in fp32. desc is optional. */
HT_API ht_status ht_timestep_embedding(const ht_timestep_embedding_desc* desc,
                                       const ht_tensor* timesteps, const ht_tensor* y,
                                       ht_stream* stream);

#endif

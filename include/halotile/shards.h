/* Parameters, gradients and optimizer state, sharded over a group.
 *
 * Each parameter is a flat array of its own dtype, of which a rank owns one range, perhaps
 * empty. A unit is a set of parameters that is made whole together. A microbatch goes:
 *
 *   forward, each unit:   acquire; prefetch the next; compute; release
 *   backward, each unit:  acquire; prefetch the next; begin_gradients; compute;
 *                         reduce_gradients; release
 *
 * and a step is zero_gradients, the microbatches, gradient_norm, and an optimizer on the
 * local shards. Transfers run on a stream of the shards' own, beside the computation.
 *
 * Run microbatch j on rank j % size. Owners add gradients in fp32 in rank order, which is
 * then microbatch order, so the sum has the same bits on any number of ranks. A rank with
 * no microbatch left makes the same calls without computing. */
#ifndef HALOTILE_SHARDS_H
#define HALOTILE_SHARDS_H

#include "halotile/collectives.h"

typedef struct ht_shards ht_shards;

typedef struct ht_parameter_desc {
  int64_t elements;
  ht_dtype dtype; /* a float */
  int32_t unit;   /* from 0, with no gaps */
  int32_t frozen; /* if not 0: no gradient and no state */
  int32_t reserved;
} ht_parameter_desc;

typedef struct ht_shards_desc {
  uint32_t struct_size;
  int32_t parameter_count;
  const ht_parameter_desc* parameters; /* the same on all ranks; copied */
  int32_t states;                      /* fp32 arrays a parameter, 0 to 8: AdamW has 2 */
  const ht_allocator* allocator;       /* optional; copied */
} ht_shards_desc;

/* Everything starts at zero. The shards live on the stream's device, and their own stream
 * takes its settings. Destroy them before the group. */
HT_API ht_status ht_shards_create(const ht_shards_desc* desc, ht_group* group,
                                  const ht_stream* stream, ht_shards** shards);

/* Waits for the transfers. First sync the streams that compute on the shards' memory.
 * Null is ignored. */
HT_API ht_status ht_shards_destroy(ht_shards* shards);

/* The elements of a parameter that a rank owns. Ranges follow each other in rank order. */
HT_API ht_status ht_shards_range(const ht_shards* shards, int32_t parameter, int32_t rank,
                                 int64_t* first, int64_t* count);

/* A parameter's arrays. State i is HT_SHARD_STATE + i. */
typedef int32_t ht_shard_array;
enum { HT_SHARD_VALUE = 0, HT_SHARD_GRADIENT = 1, HT_SHARD_STATE = 2 };

/* This rank's range of one array. The address is fixed for the life of the shards. Write
 * values only while their unit is neither prefetched nor acquired. */
HT_API ht_status ht_shards_local(const ht_shards* shards, int32_t parameter, ht_shard_array array,
                                 void** data);

/* A whole parameter's value, between acquire and release; or its fp32 gradient for this
 * microbatch, between begin_gradients and reduce_gradients. */
HT_API ht_status ht_shards_whole(const ht_shards* shards, int32_t parameter, ht_shard_array array,
                                 void** data);

/* Collective. Starts to gather a unit, after the work queued on the stream so far. Does
 * nothing if the unit is already prefetched or acquired. */
HT_API ht_status ht_shards_prefetch(ht_shards* shards, int32_t unit, ht_stream* stream);

/* Prefetches the unit, and makes the stream wait until it is whole. */
HT_API ht_status ht_shards_acquire(ht_shards* shards, int32_t unit, ht_stream* stream);

/* Lets another unit have the memory once the stream has come this far. */
HT_API ht_status ht_shards_release(ht_shards* shards, int32_t unit, ht_stream* stream);

/* Gives the unit whole gradients, zeroed, for work on the stream to fill. */
HT_API ht_status ht_shards_begin_gradients(ht_shards* shards, int32_t unit, ht_stream* stream);

/* Collective. Adds the whole gradients of ranks 0 to contributors - 1 to their owners'
 * shards, after the work queued on the stream so far. Those of other ranks are ignored. */
HT_API ht_status ht_shards_reduce_gradients(ht_shards* shards, int32_t unit, int32_t contributors,
                                            ht_stream* stream);

/* Zeroes the local gradients, after any reductions under way. */
HT_API ht_status ht_shards_zero_gradients(ht_shards* shards, ht_stream* stream);

/* Collective. Makes the stream wait for all reductions, then sets norm to the L2 norm of
 * all gradients, times scale if that is given. Both are fp32 tensors of one element. The
 * norm has the same bits on every rank and on any number of ranks. */
HT_API ht_status ht_shards_gradient_norm(ht_shards* shards, const ht_tensor* scale,
                                         const ht_tensor* norm, ht_stream* stream);

#endif

/* Parameters, gradients and optimizer state, sharded over a group.
 *
 * Each parameter is a flat array of its own dtype, of which a rank keeps one range, perhaps
 * empty. A unit is a set of parameters that is made whole together. A microbatch goes:
 *
 *   forward, each unit:   acquire; prefetch the next; compute; release
 *   backward, each unit:  acquire; prefetch the next; begin_gradients; compute;
 *                         reduce_gradients; release
 *
 * and a step is zero_gradients, the microbatches, finish_gradients, gradient_norm, expire, and
 * an optimizer on the local arrays. Transfers run on a stream of the shards' own, beside the
 * computation.
 *
 * Run microbatch j on rank j % size. Owners add gradients in fp32 in rank order, which is
 * then microbatch order, so the sum has the same bits on any number of ranks, under any
 * strategy. A rank with no microbatch left makes the same calls without computing; or see
 * agenda.h, for ranks that need not make the same calls. */
#ifndef HALOTILE_SHARDS_H
#define HALOTILE_SHARDS_H

#include "halotile/agenda.h"

typedef struct ht_shards ht_shards;

typedef struct ht_parameter_desc {
  int64_t elements;
  ht_dtype dtype;         /* a float */
  int32_t unit;           /* from 0, with no gaps */
  int32_t frozen;         /* if not 0: no gradient and no state */
  ht_dtype compute_dtype; /* of the whole value, which travels in it; by default, dtype */
  int32_t offloaded;      /* if not 0: kept in pinned host memory; it must be frozen */
  int32_t reserved;       /* 0 */
} ht_parameter_desc;

typedef int32_t ht_shard_strategy;
enum {
  HT_STRATEGY_ALL = 0,       /* a unit is gathered for each use */
  HT_STRATEGY_GRADIENTS = 1, /* it stays whole until ht_shards_expire, unless it is offloaded */
  HT_STRATEGY_NOTHING = 2    /* each rank keeps all of every array */
};

/* A parameter's arrays. State i is HT_SHARD_STATE + i. */
typedef int32_t ht_shard_array;
enum { HT_SHARD_VALUE = 0, HT_SHARD_GRADIENT = 1, HT_SHARD_STATE = 2 };

/* For a caller whose memory follows its stream's order, as PyTorch's does. It lends a unit's
 * whole values (HT_SHARD_VALUE) while they are needed. It also lends its local gradients
 * (HT_SHARD_GRADIENT), zeroed or holding an earlier sum, from their first reduction until
 * ht_shards_finish_gradients. lend returns memory aligned to 64 bytes, or null on failure.
 *
 * Both run inside a call on any shards of the same agenda, and act in the order of that call's
 * stream. With a lender, the allocator's free must do so too. */
typedef struct ht_lender {
  void* context;
  void* (*lend)(void* context, int32_t unit, ht_shard_array array, size_t bytes);
  void (*take_back)(void* context, int32_t unit, ht_shard_array array);
} ht_lender;

typedef struct ht_shards_desc {
  uint32_t struct_size;
  int32_t parameter_count;
  const ht_parameter_desc* parameters; /* the same on all ranks; copied */
  int32_t states;                      /* fp32 arrays a parameter, 0 to 8: AdamW has 2 */
  ht_shard_strategy strategy;
  const ht_allocator* allocator; /* optional; copied */
  const ht_lender* lender;       /* optional; copied */
  ht_agenda* agenda;             /* optional; of the same group */
  uint64_t key;                  /* tells these from the agenda's other shards, on all ranks */
} ht_shards_desc;

/* Everything starts at zero, which it waits for. The shards live on the stream's device, as must
 * every stream that they are given, and their own stream takes its settings. It is not collective:
 * descs that differ are found at the first call that is. */
HT_API ht_status ht_shards_create(ht_group* group, const ht_shards_desc* desc,
                                  const ht_stream* stream, ht_shards** shards);

/* Waits for the transfers. First sync the streams that compute on the shards' memory.
 * What is still lent is not given back. Null is ignored. */
HT_API ht_status ht_shards_destroy(ht_shards* shards);

/* Bytes, on the rank that needs the most of each. */
typedef struct ht_shards_needs {
  uint32_t struct_size;
  int64_t values, gradients, states; /* the local arrays on the device */
  int64_t offloaded;                 /* on the host */
  int64_t whole_values;              /* with one unit acquired and one prefetched */
  int64_t whole_gradients;           /* with one unit being filled and one reduced */
  int64_t scratch;
  int64_t gathered, reduced; /* over the network: to gather all units once, and to reduce them */
} ht_shards_needs;

/* What such shards would take on so many ranks. It allocates nothing, and needs no device. */
HT_API ht_status ht_shards_measure(const ht_shards_desc* desc, int32_t ranks,
                                   ht_shards_needs* needs);

/* The elements of a parameter that a rank keeps. Ranges follow each other in rank order, except
 * under HT_STRATEGY_NOTHING. */
HT_API ht_status ht_shards_range(const ht_shards* shards, int32_t parameter, int32_t rank,
                                 int64_t* first, int64_t* count);

/* This rank's range of one array. The address is fixed for the life of the shards, unless it is
 * lent. Write values only while their unit is not prefetched, acquired or waiting to expire.
 * Values are in dtype, and on the host if they are offloaded. Gradients and states are fp32, and
 * those of a frozen parameter are refused, as is a lender's gradient while it is not lent. */
HT_API ht_status ht_shards_local(const ht_shards* shards, int32_t parameter, ht_shard_array array,
                                 void** data);

/* A whole parameter's value, between acquire and release; or its fp32 gradient for this
 * microbatch, between begin_gradients and reduce_gradients. */
HT_API ht_status ht_shards_whole(const ht_shards* shards, int32_t parameter, ht_shard_array array,
                                 void** data);

/* Where a parameter lies in each block of memory that its unit has, in bytes. */
typedef struct ht_parameter_place {
  uint32_t struct_size;
  int32_t is_in_place; /* the whole values are the local ones, so nothing is lent for them */
  int64_t whole_value, whole_gradient, local_gradient;
  int64_t copy, copy_bytes; /* in what ht_shards_copy writes, and the size of that */
} ht_parameter_place;

HT_API ht_status ht_shards_place(const ht_shards* shards, int32_t parameter,
                                 ht_parameter_place* place);

/* Collective. Starts to gather a unit, after the work queued on the stream so far. Does
 * nothing if the unit is already prefetched or acquired. */
HT_API ht_status ht_shards_prefetch(ht_shards* shards, int32_t unit, ht_stream* stream);

/* Prefetches the unit, and makes the stream wait until it is whole. Acquires do not nest: one
 * release ends them. */
HT_API ht_status ht_shards_acquire(ht_shards* shards, int32_t unit, ht_stream* stream);

/* Lets another unit have the memory once the stream has come this far. */
HT_API ht_status ht_shards_release(ht_shards* shards, int32_t unit, ht_stream* stream);

/* Forgets the released units that HT_STRATEGY_GRADIENTS has kept whole. */
HT_API ht_status ht_shards_expire(ht_shards* shards, ht_stream* stream);

/* Collective. Gathers a unit in the dtypes that it is kept in, into `bytes` of the caller's
 * memory on the device, which is aligned to 64 bytes. */
HT_API ht_status ht_shards_copy(ht_shards* shards, int32_t unit, void* data, size_t bytes,
                                ht_stream* stream);

/* Gives the unit whole gradients, zeroed, for work on the stream to fill. Under an agenda, it
 * may wait for other ranks. */
HT_API ht_status ht_shards_begin_gradients(ht_shards* shards, int32_t unit, ht_stream* stream);

/* Takes the place of that for a caller that writes every element, and spares the zeroing. If
 * is_first is not 0, on all ranks, the unit's next reduction replaces its local gradients and does
 * not add to them, so the step needs no zero_gradients. A lone rank then writes straight into them.
 * Not for shards with an agenda or a lender. */
HT_API ht_status ht_shards_overwrite_gradients(ht_shards* shards, int32_t unit, int32_t is_first,
                                               ht_stream* stream);

/* Collective. Adds the whole gradients of ranks 0 to contributors - 1 to their owners'
 * shards, after the work queued on the stream so far. Those of other ranks are ignored. There
 * is at least one contributor. Not for shards with an agenda. */
HT_API ht_status ht_shards_reduce_gradients(ht_shards* shards, int32_t unit, int32_t contributors,
                                            ht_stream* stream);

/* Takes the place of that under an agenda, which adds this rank's gradients when their turn comes.
 * `used` has a flag for each of the unit's parameters, in order; null means all. */
HT_API ht_status ht_shards_offer_gradients(ht_shards* shards, int32_t unit, const uint8_t* used,
                                           ht_stream* stream);

/* Makes the stream wait until the local gradients are complete; collective under
 * HT_STRATEGY_NOTHING. If `used` is given, it gets a flag for each parameter: whether any rank has
 * had a gradient for it since the last such call. It is written before this returns. Under an
 * agenda, settle first. */
HT_API ht_status ht_shards_finish_gradients(ht_shards* shards, uint8_t* used, ht_stream* stream);

/* Zeroes the local gradients, after any reductions under way. */
HT_API ht_status ht_shards_zero_gradients(ht_shards* shards, ht_stream* stream);

/* Collective. Makes the stream wait for all reductions, then sets norm to the L2 norm of
 * all gradients, times scale, which is optional. Both are fp32 tensors of one element. The
 * norm has the same bits on every rank and on any number of ranks. Not for shards with a lender. */
HT_API ht_status ht_shards_gradient_norm(ht_shards* shards, const ht_tensor* scale,
                                         const ht_tensor* norm, ht_stream* stream);

/* The same of the caller's fp32 arrays on the device: one for each parameter, as long as this
 * rank's range of it, or null for zeros. Those of frozen parameters are ignored. */
HT_API ht_status ht_shards_norm(ht_shards* shards, const void* const* arrays, const ht_tensor* norm,
                                ht_stream* stream);

#endif

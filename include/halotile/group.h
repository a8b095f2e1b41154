/* Groups of ranks on one host, and collectives over shared memory.
 *
 * Every rank makes the same collective calls in the same order, and they run in that
 * order whichever streams they are on. Tensors are dense, and are taken as flat arrays.
 * Sums are made in fp32 in rank order and rounded once, so all ranks get the same bits.
 *
 * On a GPU stream, only a group of one is supported.
 *
 * No call hangs. If a rank dies, freezes, leaves, is too late or makes a different call,
 * the streams of the others fail with a message that names it, the outputs of the failed
 * collective are undefined, and every later call on the group returns that failure. */
#ifndef HALOTILE_GROUP_H
#define HALOTILE_GROUP_H

#include "halotile/memory.h"
#include "halotile/stream.h"

enum { HT_MAX_RANKS = 64 };

typedef struct ht_group ht_group;

typedef struct ht_group_desc {
  uint32_t struct_size;
  int32_t rank;
  int32_t size; /* 1 to HT_MAX_RANKS; default: 1 */
  /* Up to 64 bytes that the ranks share and no other job on the host is using. Only
   * processes of the same user are admitted. A group of one needs no name. */
  const char* name;
  double join_seconds;           /* for all ranks to arrive; default: 60 */
  double heartbeat_seconds;      /* of silence, after which a rank is frozen; default: 60 */
  double late_seconds;           /* to wait for a live rank's call; default: 1800 */
  const ht_allocator* allocator; /* optional; copied */
} ht_group_desc;

/* Returns once all ranks have joined. Ranks may be processes or threads. */
HT_API ht_status ht_group_create(const ht_group_desc* desc, ht_group** group);

/* Waits for this rank's collectives to finish or fail, then leaves. Null is ignored. */
HT_API ht_status ht_group_destroy(ht_group* group);

/* Gives up: fails the group on all ranks, with this rank's number and reason. Any thread
 * may call it while another waits. */
HT_API ht_status ht_group_abort(ht_group* group, const char* reason);

typedef int32_t ht_reduction;
enum { HT_SUM = 0, HT_MAX = 1 /* NaN wins */ };

/* Below, counts has an entry a rank, is the same on all ranks and may hold zeros. Null
 * means the even split of the whole tensor, in which the first E % size ranks have one
 * element more than the rest. */

/* whole = every rank's part, in rank order. part may be this rank's place in whole. */
HT_API ht_status ht_all_gather(ht_group* group, const ht_tensor* part, const ht_tensor* whole,
                               const int64_t* counts, ht_stream* stream);

/* part = this rank's place in the reduction of every rank's whole, which is a float
 * tensor. part may be that place in whole. */
HT_API ht_status ht_reduce_scatter(ht_group* group, const ht_tensor* whole, const ht_tensor* part,
                                   const int64_t* counts, ht_reduction reduction,
                                   ht_stream* stream);

/* In place, on a float tensor. */
HT_API ht_status ht_all_reduce(ht_group* group, const ht_tensor* tensor, ht_reduction reduction,
                               ht_stream* stream);

/* In place. */
HT_API ht_status ht_broadcast(ht_group* group, const ht_tensor* tensor, int32_t root,
                              ht_stream* stream);

/* Cuts x by send_counts and sends piece r to rank r; y gets the pieces that arrive, in
 * rank order, with the sizes in receive_counts. These counts are each rank's own. Null
 * means equal pieces. */
HT_API ht_status ht_all_to_all(ht_group* group, const ht_tensor* x, const int64_t* send_counts,
                               const ht_tensor* y, const int64_t* receive_counts,
                               ht_stream* stream);

/* Later work on the stream waits until every rank's stream has come this far. */
HT_API ht_status ht_barrier(ht_group* group, ht_stream* stream);

#endif

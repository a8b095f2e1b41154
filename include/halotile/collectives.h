/* Collectives, and messages between two ranks.
 *
 * Every rank of a group makes the same calls in the same order. A rank's calls run in the order
 * that it made them, whichever of the job's groups and whichever streams they are on, and each
 * waits for the ranks that it involves. The first on a GPU after one on the CPU makes the host
 * wait for that one. None can be part of a graph, unless its group has one rank.
 *
 * Tensors are dense, of any dtype, and are taken as flat arrays. A reduction goes in rank order,
 * so all ranks and transports get the same bits. Half precision is worked in fp32 and rounded
 * once, and integers wrap.
 *
 * Ranks are numbered within the group, and counts are in elements. A refused call tells no other
 * rank, so correct it and call again, or call ht_group_abort. */
#ifndef HALOTILE_COLLECTIVES_H
#define HALOTILE_COLLECTIVES_H

#include "halotile/group.h"

/* NaN wins a maximum or minimum. A mean needs floats. Of bools, a sum is "any". */
typedef int32_t ht_reduction;
enum {
  HT_REDUCE_SUM = 0,
  HT_REDUCE_MAX = 1,
  HT_REDUCE_MIN = 2,
  HT_REDUCE_PRODUCT = 3,
  HT_REDUCE_MEAN = 4
};

/* Below, counts has an entry a rank, is the same on all ranks and may hold zeros. Null
 * means the even split of the whole tensor, in which the first E % size ranks have one
 * element more than the rest. */

/* whole = every rank's part, in rank order. part may be this rank's place in whole. */
HT_API ht_status ht_all_gather(ht_group* group, const ht_tensor* part, const ht_tensor* whole,
                               const int64_t* counts, ht_stream* stream);

/* part = this rank's place in the reduction of every rank's whole. part may be that place in
 * whole. */
HT_API ht_status ht_reduce_scatter(ht_group* group, const ht_tensor* whole, const ht_tensor* part,
                                   const int64_t* counts, ht_reduction reduction,
                                   ht_stream* stream);

/* In place. */
HT_API ht_status ht_all_reduce(ht_group* group, const ht_tensor* tensor, ht_reduction reduction,
                               ht_stream* stream);

/* The same three for many tensors, each of its own dtype, at the cost of one call. No two of the
 * splits may overlap. */
typedef struct ht_split {
  const ht_tensor *whole, *part;
  const int64_t* counts;
} ht_split;

HT_API ht_status ht_all_gather_many(ht_group* group, const ht_split* splits, int32_t count,
                                    ht_stream* stream);
HT_API ht_status ht_reduce_scatter_many(ht_group* group, const ht_split* splits, int32_t count,
                                        ht_reduction reduction, ht_stream* stream);
HT_API ht_status ht_all_reduce_many(ht_group* group, const ht_tensor* tensors, int32_t count,
                                    ht_reduction reduction, ht_stream* stream);

/* In place. */
HT_API ht_status ht_broadcast(ht_group* group, const ht_tensor* tensor, int32_t root,
                              ht_stream* stream);

/* Cuts x by send_counts and sends piece r to rank r; y gets the pieces that arrive, in
 * rank order, with the sizes in receive_counts. These counts are each rank's own, so if two ranks
 * disagree about one, the rest may learn of it only later. Null means equal pieces. */
HT_API ht_status ht_all_to_all(ht_group* group, const ht_tensor* x, const int64_t* send_counts,
                               const ht_tensor* y, const int64_t* receive_counts,
                               ht_stream* stream);

/* Later work on the stream waits until every rank's stream has come this far. */
HT_API ht_status ht_barrier(ht_group* group, ht_stream* stream);

typedef struct ht_message {
  const ht_tensor* tensor;
  int32_t peer;     /* another rank */
  int32_t receives; /* 0 sends */
} ht_message;

/* Involves only the ranks that it names. A send waits for its receive, however small it is, so
 * ranks that both send and receive, as in a ring, must do that in one call. What two ranks pass
 * each other in one call must be in one call on both, in the same order. On GPUs, a call with
 * several peers may hold each of them until all have come. */
HT_API ht_status ht_send_receive(ht_group* group, const ht_message* messages, int32_t count,
                                 ht_stream* stream);

#endif

/* Lets ranks use their shards in different ways: skip a unit, take units in another order, or
 * have nothing to do. One agenda serves all the shards of a group, on one device.
 *
 * Whenever a rank needs a unit, or has gradients to give, its host waits for a vote of all ranks
 * over the control channel. All then queue the same transfers, so a rank serves its shard of a unit
 * that it does not need. It does that only inside the calls of its shards and of this header. So
 * settle before anything else that involves other ranks, and before writing values. */
#ifndef HALOTILE_AGENDA_H
#define HALOTILE_AGENDA_H

#include "halotile/collectives.h"

typedef struct ht_agenda ht_agenda;

HT_API ht_status ht_agenda_create(ht_group* group, ht_agenda** agenda);

/* Its shards keep it alive. Null is ignored. */
HT_API ht_status ht_agenda_destroy(ht_agenda* agenda);

/* Says how many optimizer steps this rank has taken, and how many microbatches make the present
 * one. Ranks that differ in either get an error.
 *
 * With 0 microbatches, gradients are added as they are offered. Otherwise those of each backward
 * pass are added in rank order, and a unit may be offered once in a pass. A rank then waits if it
 * holds the gradients of two units that a lower rank may yet offer. */
HT_API ht_status ht_agenda_declare(ht_agenda* agenda, int64_t steps, int64_t microbatches);

/* What a rank has come to the end of. */
typedef int32_t ht_stage;
enum {
  HT_AFTER_FORWARD = 0,
  HT_AFTER_BACKWARD = 1,     /* the next stage of a rank that has offered gradients */
  HT_AFTER_MICROBATCHES = 2, /* its share of those that were declared */
  HT_AFTER_ALL = 3           /* whatever it had to do with the shards */
};

/* Serves the other ranks until none is busy with the shards, and none waits at an earlier stage.
 * Then makes the stream wait for all transfers. No gradient is added while a rank is in or after
 * its forward pass, since it may still clear the old ones. */
HT_API ht_status ht_agenda_settle(ht_agenda* agenda, ht_stage stage, ht_stream* stream);

#endif

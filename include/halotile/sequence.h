/* Several ops in one call, described once and run on any addresses: for a language in which
 * building arguments, or crossing into C, costs more than a small op does. */
#ifndef HALOTILE_SEQUENCE_H
#define HALOTILE_SEQUENCE_H

#include "halotile/stream.h"

/* op is a function's name without "ht_": any that takes an args struct and a workspace, or
 * "copy" or "add", whose args are an array of their tensor pointers. In each tensor, data
 * holds no address but an index into the addresses of the run. */
typedef struct ht_step {
  const char* op;
  const void* args;
} ht_step;

typedef struct ht_sequence {
  uint32_t struct_size;
  int32_t step_count;
  const ht_step* steps;
  int32_t address_count;
} ht_sequence;

HT_API ht_status ht_sequence_workspace(const ht_sequence* sequence, void* const* addresses,
                                       const ht_stream* stream, size_t* bytes);

/* Checks all of the steps, and then queues them in order. */
HT_API ht_status ht_sequence_run(const ht_sequence* sequence, void* const* addresses,
                                 ht_workspace workspace, ht_stream* stream);

#endif

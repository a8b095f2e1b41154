/* A counter-based generator: a value depends on its coordinates alone, never on what was
 * drawn before it, beside it or on another rank. */
#ifndef HALOTILE_RANDOM_H
#define HALOTILE_RANDOM_H

#include "halotile/stream.h"

typedef int32_t ht_distribution;
enum { HT_RANDOM_NORMAL = 0, HT_RANDOM_UNIFORM = 1 };

typedef struct ht_random_desc {
  uint32_t struct_size;
  ht_distribution distribution;
  uint64_t seed;
  uint32_t purpose; /* tells apart draws for one sequence, such as noise and timestep */
  float scale;      /* default: 1 */
  double offset;
} ht_random_desc;

/* Fills row n of the float tensor y [N,E] from sequence number sequences[n] (int64, [N]).
 * E is at most 2^34.
 *
 * Elements 4i to 4i+3 come from the four words b of Philox4x32-10, with key (seed's low
 * word, high word) and counter (i, purpose, sequence's low word, high word). Let
 * u = (b >> 8) / 2^24. A uniform value is u. A normal pair is r cos(t), r sin(t), with
 * r = sqrt(-2 log(1 - u0)) and t = 2 pi u1. y is offset + scale * value. */
HT_API ht_status ht_random(const ht_random_desc* desc, const ht_tensor* sequences,
                           const ht_tensor* y, ht_stream* stream);

#endif

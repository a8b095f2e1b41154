/* Statuses, error messages and the version. */
#ifndef HALOTILE_STATUS_H
#define HALOTILE_STATUS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define HT_API extern "C" __attribute__((visibility("default")))
#else
#define HT_API __attribute__((visibility("default")))
#endif

/* Any call may give statuses 1 to 3, 7 and 8; a sync, or a call on a job, also 4 to 6; and a VAE's
 * pass also 9 and 10. Take an unknown one for a failure. */
typedef int32_t ht_status;
enum {
  HT_OK = 0,
  HT_INVALID_ARGUMENT = 1, /* the call is wrong, or has a later version's constant */
  HT_UNSUPPORTED = 2,      /* the call is sound, but this build or machine cannot do it */
  HT_OUT_OF_MEMORY = 3,
  HT_RANK_FAILED = 4,   /* a rank died, froze, left or gave up */
  HT_RANK_MISMATCH = 5, /* ranks disagree about a collective */
  HT_TIMEOUT = 6,       /* a rank never joined, or never made its call */
  HT_SYSTEM = 7,        /* the operating system or CUDA failed */
  HT_INTERNAL = 8,      /* a bug in halotile */
  HT_CANCELLED = 9,     /* a progress callback asked to stop */
  HT_NOT_FINITE = 10    /* an input holds NaN or infinity, or a result overflowed */
};

/* The message of this thread's latest failed call; "" before any. Valid until the
 * thread's next failed call. It is cut at 1,023 bytes, perhaps inside a UTF-8 character. */
HT_API const char* ht_last_error(void);

/* "major.minor.patch" of the library that is loaded. The string lasts for ever. */
HT_API const char* ht_version(void);

#endif

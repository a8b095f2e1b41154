/* Which kernel a call takes, and how to change that.
 *
 * On a GPU, several kernels can do a convolution or an attention. A fixed rule picks one, unless
 * the stream has been told of a better one for that "problem": the pass, the dtype, the layer and
 * the width or key count. The batch and the rows or queries are no part of a problem, so a choice
 * among our own kernels keeps every promise. It may change the last bits, so all ranks must load
 * the same one, and the workspace, so ask for that afterwards.
 *
 * No other thread may use the stream during one of these calls. */
#ifndef HALOTILE_TUNING_H
#define HALOTILE_TUNING_H

#include "halotile/stream.h"

/* The strings last until the watcher returns. */
typedef struct ht_kernel_report {
  uint32_t struct_size;
  const char*
      problem; /* "conv_forward bf16 channels=320 ...", or just the op if it has one kernel */
  const char* kernel;
  const char* reason;
  const char* candidates; /* all that could do the call, with spaces between */
  const char* line;       /* for a log: the problem, the call's sizes, the kernel and the reason */
} ht_kernel_report;

/* Calls the watcher for each kernel that an op takes, on the caller's thread, as the op is queued.
 * A VAE and the ops of spatial.h report only kernels that had rivals. The watcher must not call the
 * library. Null stops that. */
typedef void (*ht_kernel_watcher)(const ht_kernel_report* report, void* data);
HT_API ht_status ht_stream_watch(ht_stream* stream, ht_kernel_watcher watcher, void* data);

/* The rest refuse a CPU stream.
 *
 * Makes the stream take that kernel for the problem wherever it can; a null problem means all that
 * have no choice of their own. A null kernel takes the choice back. Take both names from a report:
 * a later version may add others. */
HT_API ht_status ht_stream_prefer(ht_stream* stream, const char* problem, const char* kernel);

enum { HT_MAX_TUNING_BYTES = 1 << 20 }; /* the most that is loaded */

/* The stream's choices for single problems, as the text of a tuning file. Sets *bytes to its
 * length, and writes as much of it as capacity allows, with no final zero. text is optional if
 * capacity is 0. */
HT_API ht_status ht_stream_save_tuning(const ht_stream* stream, char* text, size_t capacity,
                                       size_t* bytes);

/* Replaces those choices. Refuses text that is damaged, or for another device, CUDA or cuDNN. */
HT_API ht_status ht_stream_load_tuning(ht_stream* stream, const char* text, size_t bytes);

#endif

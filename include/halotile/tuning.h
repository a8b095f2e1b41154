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
 * It must not call the library. Null stops that. */
typedef void (*ht_kernel_watcher)(const ht_kernel_report* report, void* data);
HT_API ht_status ht_stream_watch(ht_stream* stream, ht_kernel_watcher watcher, void* data);

/* Makes a GPU stream take that kernel for the problem wherever it can; a null problem means all
 * that have no choice of their own. A null kernel takes the choice back. The kernels are sm80,
 * sm90, sm90-1x8x32, sm90-2x8x16, sm90-3x8x8, and cuDNN's first three repeatable plans: cudnn,
 * cudnn-2 and cudnn-3. */
HT_API ht_status ht_stream_prefer(ht_stream* stream, const char* problem, const char* kernel);

enum { HT_MAX_TUNING_BYTES = 1 << 20 };

/* The stream's choices for single problems, as the text of a tuning file. Sets *bytes to its
 * length, and writes it, with no final zero, if capacity is that much. */
HT_API ht_status ht_tuning_save(const ht_stream* stream, char* text, size_t capacity,
                                size_t* bytes);

/* Replaces those choices. Refuses text that is damaged, or for another device, build or cuDNN. */
HT_API ht_status ht_tuning_load(ht_stream* stream, const char* text, size_t bytes);

#endif

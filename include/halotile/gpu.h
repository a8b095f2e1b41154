/* NVIDIA GPUs, from Ampere on. Their code is in libhalotile_cuda.so, which must lie beside
 * libhalotile.so and is loaded on first use. Where no GPU can be used, a call that needs one
 * is HT_UNSUPPORTED, and its message says why. No call changes the current CUDA device. */
#ifndef HALOTILE_GPU_H
#define HALOTILE_GPU_H

#include "halotile/stream.h"

/* At least 1 on success. */
HT_API ht_status ht_gpu_count(int32_t* count);

typedef struct ht_gpu_info {
  uint32_t struct_size;
  char name[256];
  int32_t compute_capability; /* such as 86 */
  int32_t multiprocessors;
  int64_t memory_bytes;
  int32_t driver_version, runtime_version; /* of CUDA; 13010 is 13.1 */
  int32_t cublaslt_version;                /* 130100 is 13.1.0; 0 if it is absent */
  int32_t cudnn_version;                   /* 91900 is 9.19.0; 0 if it, or its header, was absent */
  int32_t compiler_version;                /* of the CUDA that built the backend */
} ht_gpu_info;

/* Fills info, up to its struct_size. Works for a card that is too old, too. */
HT_API ht_status ht_gpu_describe(int32_t index, ht_gpu_info* info);

/* Work that is queued once and run many times, at the cost of one launch: a CUDA graph. */
typedef struct ht_graph ht_graph;

/* Until ht_graph_end, the GPU stream's work is recorded and not run. Meanwhile the stream
 * cannot be synced, and neither waits for another stream nor is waited for. A graph holds
 * no VAE's pass, and no collective of several ranks. On a CPU stream, these are HT_UNSUPPORTED. */
HT_API ht_status ht_graph_begin(ht_stream* stream);
HT_API ht_status ht_graph_end(ht_stream* stream, ht_graph** graph);

/* Queues the work on the stream that recorded it, with the addresses that it had then. */
HT_API ht_status ht_graph_launch(const ht_graph* graph, ht_stream* stream);

/* Safe while the graph runs. Null is ignored. */
HT_API ht_status ht_graph_destroy(ht_graph* graph);

#endif

/* Streams and events. A stream runs its work in order, apart from the caller and from
 * other streams; only events and syncs order them. This holds on the CPU too. */
#ifndef HALOTILE_STREAM_H
#define HALOTILE_STREAM_H

#include "halotile/tensor.h"

typedef struct ht_stream ht_stream;
typedef struct ht_event ht_event;

/* Instruction sets of the CPU kernels. Each is its own "kind of device": results
 * differ between them in the last bits. */
typedef int32_t ht_cpu_isa;
enum {
  HT_ISA_BEST = 0,
  HT_ISA_PORTABLE = 1,
  HT_ISA_AVX2 = 2,
  HT_ISA_AVX512 = 3,
  /* The same, but GEMM and direct convolution in bf16 take the dot-product instruction, to which a
   * subnormal number is zero. */
  HT_ISA_AVX512_BF16 = 4
};

typedef struct ht_stream_desc {
  uint32_t struct_size;
  ht_device device; /* default: the CPU */
  int32_t threads;  /* 1 to 1024; default: the processors that the caller may run on */
  /* Default: $HALOTILE_CPU_ISA (portable, avx2, avx512 or avx512bf16) if set, else the
   * best that the processor has. One that it lacks is HT_UNSUPPORTED. */
  ht_cpu_isa isa;
  /* A test mode, on when not 0. Default: $HALOTILE_SHUFFLE_SEED if set. The work of all
   * such streams is held back until the host waits, then runs in a legal order drawn
   * from the seeds, so that a missing wait gives a wrong answer. */
  uint64_t shuffle_seed;
  /* On a GPU, which ignores threads, isa, shuffle_seed, immediate and run_in_parallel. The caller's
   * cudaStream_t, which must be of this device and outlive the stream. Null makes a new one, so
   * for CUDA's stream 0, pass cudaStreamLegacy, which is (void*)1. */
  void* cuda_stream;
  /* On a GPU. If not 0, fp32 convolution and GEMM round their inputs to 11 bits. */
  int32_t tf32;
  /* On the CPU, for a host whose own ops are synchronous. If not 0, a call does its work before
   * it returns, ht_stream_wait blocks, and shuffle_seed is ignored. A fault is returned by its own
   * call, and leaves the stream usable. One thread at a time uses such a stream. */
  int32_t immediate;
  /* Optional: lends the host's own threads, which would otherwise compete with ours. It must call
   * task(data) on 1 to `threads` threads and wait for them, as OpenMP's GOMP_parallel does. It is
   * called on the stream's own thread, or on the caller's if the stream is immediate. */
  void (*run_in_parallel)(void (*task)(void* data), void* data, unsigned threads, unsigned zero);
} ht_stream_desc;

/* desc may be null, for the defaults. */
HT_API ht_status ht_stream_create(const ht_stream_desc* desc, ht_stream** stream);

/* Waits for the stream's work, then frees it. Sync first to learn of a failure. Null is ignored. */
HT_API ht_status ht_stream_destroy(ht_stream* stream);

/* Fills desc, up to its struct_size, with the settings that the stream ended up with. A
 * cuda_stream that the library made stays the library's. */
HT_API ht_status ht_stream_describe(const ht_stream* stream, ht_stream_desc* desc);

/* Waits for all work queued so far. Once some work has failed, later outputs are undefined
 * and every sync returns that failure; so does a stream that waited for it. */
HT_API ht_status ht_stream_sync(ht_stream* stream);

/* Makes later work on the stream wait for the event as it is recorded now. A GPU stream
 * cannot wait for a CPU stream, which is HT_UNSUPPORTED: sync the event instead. */
HT_API ht_status ht_stream_wait(ht_stream* stream, const ht_event* event);

/* Names the calls that this thread makes in between, for a profiler of the stream's device:
 * an NVTX range on a GPU. Each op has a range of its own, too. */
HT_API ht_status ht_range_push(const char* name, const ht_stream* stream);
HT_API ht_status ht_range_pop(const ht_stream* stream);

/* A new event counts as done. */
HT_API ht_status ht_event_create(ht_event** event);

/* Safe while streams still wait for the event. Null is ignored. */
HT_API ht_status ht_event_destroy(ht_event* event);

/* Points the event at the work queued on the stream so far. */
HT_API ht_status ht_event_record(ht_event* event, ht_stream* stream);

/* The same, and it notes when the stream comes this far. Waiting for such an event is slower on
 * a GPU. */
HT_API ht_status ht_event_record_time(ht_event* event, ht_stream* stream);

/* Waits for two events that noted their times on one device, and gives the second's less the
 * first's. */
HT_API ht_status ht_event_seconds(const ht_event* first, const ht_event* second, double* seconds);

/* Waits for the event's work, and returns its failure if it had one. */
HT_API ht_status ht_event_sync(const ht_event* event);

/* Sets *done to 1 or 0 without waiting. Work that failed counts as done. */
HT_API ht_status ht_event_query(const ht_event* event, int32_t* done);

#endif

/* Tensors: borrowed views of someone else's memory. */
#ifndef HALOTILE_TENSOR_H
#define HALOTILE_TENSOR_H

#include "halotile/status.h"

enum { HT_MAX_RANK = 6 }; /* of a tensor; fixed, since structs hold arrays this long */

/* DLPack's device types. CUDA_HOST is pinned host memory, which a GPU can copy to or from
 * while it computes; a tensor in it counts as on the CPU. */
enum { HT_DEVICE_CPU = 1, HT_DEVICE_CUDA = 2, HT_DEVICE_CUDA_HOST = 3 };

typedef struct ht_device {
  int32_t type;
  int32_t index;
} ht_device;

/* DLPack's (code, bits, lanes), read as one little-endian word. */
typedef uint32_t ht_dtype;
enum {
  HT_FLOAT32 = 0x12002,
  HT_FLOAT16 = 0x11002,
  HT_BFLOAT16 = 0x11004,
  /* The rest are for indices, masks, copies and collectives. */
  HT_FLOAT64 = 0x14002,
  HT_INT64 = 0x14000,
  HT_INT32 = 0x12000,
  HT_INT16 = 0x11000,
  HT_INT8 = 0x10800,
  HT_UINT8 = 0x10801,
  HT_BOOL = 0x10806 /* one byte; any value but 0 is true */
};

/* Has the layout of DLPack's DLTensor, so a pointer to one may be cast to the other.
 * Element [i, j, ...] is i * strides[0] + j * strides[1] + ... elements past
 * data + byte_offset, which must be aligned to one element. device and dtype have no default. */
typedef struct ht_tensor {
  void* data;
  ht_device device;
  int32_t rank; /* 0 to HT_MAX_RANK */
  ht_dtype dtype;
  const int64_t* shape;
  const int64_t* strides; /* of any sign; null means dense, last dimension fastest */
  uint64_t byte_offset;
} ht_tensor;

/* Scratch memory on the stream's device, of any alignment. An op needs nothing from it
 * and leaves nothing in it, so the ops that one thread queues on one stream can share it. */
typedef struct ht_workspace {
  void* data;
  size_t bytes;
} ht_workspace;

#endif

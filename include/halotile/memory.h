/* Device memory, for callers that have no allocator of their own. */
#ifndef HALOTILE_MEMORY_H
#define HALOTILE_MEMORY_H

#include "halotile/tensor.h"

/* Uninitialised memory, aligned to 64 bytes. Never null on success. */
HT_API ht_status ht_allocate(ht_device device, size_t bytes, void** data);

/* Frees at once, on the device that allocated it: first wait for every stream that uses the
 * memory. Null is ignored. */
HT_API ht_status ht_free(ht_device device, void* data);

/* Lets a long-lived object take its memory from the caller, on any of the three kinds of device.
 * Both callbacks are required. They run only inside a halotile call, destroying included, on the
 * calling thread. allocate returns memory aligned to 64 bytes, or null on failure. free is called
 * once no stream uses the memory. */
typedef struct ht_allocator {
  void* context;
  void* (*allocate)(void* context, ht_device device, size_t bytes);
  void (*free)(void* context, ht_device device, void* data);
} ht_allocator;

#endif

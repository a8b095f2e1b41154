/* Compiled as strict C99, to show that the header needs nothing more. */
#include "halotile/halotile.h"

ht_status double_in_c99(float* values, int64_t count) {
  const ht_stream_desc desc = {.struct_size = sizeof(ht_stream_desc), .threads = 1};
  const ht_tensor x = {.data = values,
                       .device = {HT_DEVICE_CPU, 0},
                       .rank = 1,
                       .dtype = HT_FLOAT32,
                       .shape = &count};
  ht_stream* stream = NULL;
  ht_status status = ht_stream_create(&desc, &stream);
  if (status == HT_OK) status = ht_add(&x, &x, &x, stream);
  if (status == HT_OK) status = ht_stream_sync(stream);
  ht_stream_destroy(stream);
  return status;
}

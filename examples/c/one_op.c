/* A 3x3 convolution that sums each pixel's neighbours.
 *
 *   cc one_op.c $(pkg-config --cflags --libs halotile) */
#include "check.h"

int main(void) {
  float ones[9] = {1, 1, 1, 1, 1, 1, 1, 1, 1}, sums[9];
  const int64_t shape[] = {1, 3, 3, 1};
  const ht_tensor x = floats(ones, 4, shape), y = floats(sums, 4, shape);
  const ht_conv2d_desc desc = {
      .struct_size = sizeof desc, .pad_top = 1, .pad_bottom = 1, .pad_left = 1, .pad_right = 1};
  const ht_conv2d_forward_args args = {
      .struct_size = sizeof args, .desc = &desc, .x = &x, .weight = &x, .y = &y};

  ht_stream* stream = NULL;
  ht_workspace workspace = {NULL, 0};
  check(ht_stream_create(NULL, &stream));
  check(ht_conv2d_forward_workspace(&args, stream, &workspace.bytes));
  check(ht_allocate(x.device, workspace.bytes, &workspace.data));
  check(ht_conv2d_forward(&args, workspace, stream));
  check(ht_stream_sync(stream));
  for (int i = 0; i < 9; ++i) printf("%g\n", sums[i]);

  check(ht_free(x.device, workspace.data));
  return ht_stream_destroy(stream);
}

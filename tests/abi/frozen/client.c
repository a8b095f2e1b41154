/* A program written for version 1.0, which every later 1.x must run. Never edit it. */
#include <halotile/halotile.h>
#include <stdio.h>
#include <stdlib.h>

static const ht_device kCpu = {HT_DEVICE_CPU, 0};

static void check(ht_status status) {
  if (status == HT_OK) return;
  puts(ht_last_error());
  exit(1);
}

static ht_tensor floats(void* data, int32_t rank, const int64_t* shape) {
  const ht_tensor tensor = {data, kCpu, rank, HT_FLOAT32, shape, NULL, 0};
  return tensor;
}

/* Structs within structs, and a workspace. */
static void convolve(ht_stream* stream) {
  const int64_t shape[] = {1, 2, 2, 1};
  float values[] = {1, 2, 3, 4}, sums[4];
  const ht_tensor x = floats(values, 4, shape), y = floats(sums, 4, shape);
  const ht_conv2d_desc desc = {.struct_size = sizeof desc, .pad_top = 1, .pad_right = 1};
  ht_conv2d_forward_args args = {.struct_size = sizeof args, .desc = &desc, .x = &x, .y = &y};
  ht_workspace workspace = {NULL, 0};
  printf("refused: %d\n", ht_conv2d_forward(&args, workspace, stream) == HT_INVALID_ARGUMENT);
  args.weight = &x;
  check(ht_conv2d_forward_workspace(&args, stream, &workspace.bytes));
  check(ht_allocate(kCpu, workspace.bytes, &workspace.data));
  check(ht_conv2d_forward(&args, workspace, stream));
  check(ht_stream_sync(stream));
  check(ht_free(kCpu, workspace.data));
  printf("convolved: %g %g %g %g\n", sums[0], sums[1], sums[2], sums[3]);
}

static void* allocate(void* live, ht_device device, size_t bytes) {
  void* data = NULL;
  check(ht_allocate(device, bytes, &data));
  ++*(int*)live;
  return data;
}

static void release(void* live, ht_device device, void* data) {
  check(ht_free(device, data));
  --*(int*)live;
}

/* Arrays of structs, and callbacks. */
static void shard(ht_group* group, ht_stream* stream) {
  int live = 0;
  const ht_allocator allocator = {&live, allocate, release};
  const ht_parameter_desc parameters[] = {{.elements = 9, .dtype = HT_FLOAT32},
                                          {.elements = 16, .dtype = HT_BFLOAT16}};
  const ht_shards_desc desc = {.struct_size = sizeof desc,
                               .parameter_count = 2,
                               .parameters = parameters,
                               .strategy = HT_STRATEGY_GRADIENTS,
                               .allocator = &allocator};
  ht_shards* shards = NULL;
  float norm = 0;
  const ht_tensor result = floats(&norm, 0, NULL);
  check(ht_shards_create(group, &desc, stream, &shards));
  check(ht_shards_begin_gradients(shards, 0, stream));
  for (int32_t i = 0; i < 2; ++i) {
    ht_tensor gradient = floats(NULL, 1, &parameters[i].elements);
    check(ht_shards_whole(shards, i, HT_SHARD_GRADIENT, &gradient.data));
    check(ht_fill(2, &gradient, stream));
  }
  check(ht_shards_reduce_gradients(shards, 0, 1, stream));
  check(ht_shards_gradient_norm(shards, NULL, &result, stream));
  check(ht_all_reduce(group, &result, HT_REDUCE_MAX, stream));
  check(ht_stream_sync(stream));
  printf("norm: %g, in our memory: %d\n", norm, live > 0);
  check(ht_shards_destroy(shards));
  printf("blocks left: %d\n", live);
}

/* A struct that the library fills, and must not overrun. */
static void describe_a_vae(void) {
  const ht_vae_config entries[] = {{.key = "_class_name", .text = "AutoencoderKL"},
                                   {.key = "latent_channels", .text = "16"}};
  const ht_vae_config config = {.items = entries, .count = 2};
  struct {
    ht_vae_info info;
    int64_t after;
  } guarded = {{.struct_size = sizeof(ht_vae_info)}, 7};
  ht_vae* vae = NULL;
  check(ht_vae_create(&config, &vae));
  check(ht_vae_describe(vae, &guarded.info));
  check(ht_vae_destroy(vae));
  printf("latent channels: %d, then %d\n", (int)guarded.info.latent_channels, (int)guarded.after);
}

int main(void) {
  const ht_group_desc alone = {.struct_size = sizeof alone};
  ht_stream* stream = NULL;
  ht_group* group = NULL;
  check(ht_stream_create(NULL, &stream));
  check(ht_group_create(&alone, &group));
  convolve(stream);
  shard(group, stream);
  describe_a_vae();
  check(ht_group_destroy(group));
  return ht_stream_destroy(stream);
}

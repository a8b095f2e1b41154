/* Decodes a latent within a limit on memory, on the ranks that a launcher has started. It prints
 * the same picture for any limit and any number of ranks. The small VAE's weights are made up.
 *
 *   ./tiled_decode [MiB] */
#include "check.h"

enum { kRows = 256, kColumns = 16, kMostWeights = 200 };

/* Stands in for a file's tensor. */
static ht_tensor made_up(int32_t rank, const int64_t* shape) {
  int64_t count = 1;
  for (int dim = 0; dim < rank; ++dim) count *= shape[dim];
  ht_tensor tensor = floats(NULL, rank, shape);
  check(ht_allocate(tensor.device, count * sizeof(float), &tensor.data));
  for (int64_t at = 0; at < count; ++at)
    ((float*)tensor.data)[at] = (float)((at * at + count) % 101 - 50) / 200;
  return tensor;
}

int main(int count, char** arguments) {
  /* Parse a config.json into this form with the library of your choice. */
  const ht_vae_config widths[] = {{.text = "32"}, {.text = "32"}};
  const ht_vae_config down[] = {{.text = "DownEncoderBlock2D"}, {.text = "DownEncoderBlock2D"}};
  const ht_vae_config up[] = {{.text = "UpDecoderBlock2D"}, {.text = "UpDecoderBlock2D"}};
  const ht_vae_config entries[] = {{.key = "_class_name", .text = "AutoencoderKL"},
                                   {.key = "block_out_channels", .items = widths, .count = 2},
                                   {.key = "down_block_types", .items = down, .count = 2},
                                   {.key = "up_block_types", .items = up, .count = 2}};
  const ht_vae_config config = {.items = entries, .count = 4};
  ht_vae* vae = NULL;
  ht_vae_info model = {.struct_size = sizeof model};
  check(ht_vae_create(&config, &vae));
  check(ht_vae_describe(vae, &model));

  static ht_vae_weight_info listed[kMostWeights];
  static ht_tensor weights[kMostWeights];
  for (int index = 0; index < model.weight_count; ++index) {
    listed[index].struct_size = sizeof listed[index];
    check(ht_vae_weight_describe(vae, index, &listed[index]));
    weights[index] = made_up(listed[index].rank, listed[index].shape);
  }

  ht_launcher_info job;
  const int64_t latent_shape[] = {1, model.latent_channels, kRows, kColumns};
  const ht_tensor latent = made_up(4, latent_shape);
  const ht_vae_plan_desc desc = {
      .struct_size = sizeof desc,
      .input = &latent,
      .memory_bytes = count > 1 ? strtol(arguments[1], NULL, 10) << 20 : 0,
      .group = join(&job)};
  ht_stream* stream = NULL;
  ht_vae_plan* plan = NULL;
  ht_vae_plan_info planned = {.struct_size = sizeof planned};
  check(ht_stream_create(NULL, &stream));
  check(ht_vae_plan_create(vae, &desc, stream, &plan));
  check(ht_vae_plan_describe(plan, &planned));

  const ht_tensor picture = made_up(planned.output_rank, planned.output_shape);
  const ht_vae_args args = {
      .struct_size = sizeof args, .weights = weights, .x = &latent, .y = &picture};
  check(ht_vae_forward(plan, &args, stream, NULL));
  if (job.rank == 0) {
    fprintf(stderr, "%lld bytes, in %lld bands\n", (long long)planned.memory_bytes,
            (long long)planned.bands);
    for (int at = 0; at < 3 * 2 * kRows * 2 * kColumns; ++at)
      printf("%.9g\n", ((float*)picture.data)[at]);
  }

  for (int index = 0; index < model.weight_count; ++index)
    check(ht_free(latent.device, weights[index].data));
  check(ht_free(latent.device, latent.data));
  check(ht_free(picture.device, picture.data));
  check(ht_vae_plan_destroy(plan));
  check(ht_vae_destroy(vae));
  check(ht_stream_destroy(stream));
  return ht_group_destroy(desc.group);
}

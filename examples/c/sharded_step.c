/* One step of AdamW on a sharded parameter, which four microbatches each pull towards a target.
 * It prints the same numbers on any number of ranks.
 *
 *   torchrun --no-python --nproc-per-node 2 ./sharded_step */
#include "check.h"

enum { kElements = 5, kMicrobatches = 4 };
static const int64_t kRow[] = {1, kElements};
static float targets[kMicrobatches][kElements] = {
    {1, 2, -3, 4, 0}, {2, -5, 1, 0, 1}, {0, 1, 1, -9, 2}, {3, 1, -1, 2, 3}};

static ht_tensor whole(const ht_shards* shards, ht_shard_array array) {
  void* data = NULL;
  check(ht_shards_whole(shards, 0, array, &data));
  return floats(data, 2, kRow);
}

static ht_tensor local(const ht_shards* shards, ht_shard_array array, const int64_t* count) {
  void* data = NULL;
  check(ht_shards_local(shards, 0, array, &data));
  return floats(data, 1, count);
}

int main(void) {
  ht_launcher_info job;
  ht_group* group = join(&job);
  ht_stream* stream = NULL;
  ht_shards* shards = NULL;
  const ht_parameter_desc parameter = {.elements = kElements, .dtype = HT_FLOAT32};
  const ht_shards_desc desc = {
      .struct_size = sizeof desc, .parameter_count = 1, .parameters = &parameter, .states = 2};
  check(ht_stream_create(NULL, &stream));
  check(ht_shards_create(group, &desc, stream, &shards));

  /* What queued work uses must last until the stream has passed it. */
  float loss, norm, rate = 0.1F, result[kElements];
  int64_t step = 1;
  const ht_tensor losses = floats(&loss, 1, kRow);
  for (int done = 0; done < kMicrobatches; done += job.size) {
    const int busy_ranks = kMicrobatches - done < job.size ? kMicrobatches - done : job.size;
    check(ht_shards_acquire(shards, 0, stream));
    check(ht_shards_begin_gradients(shards, 0, stream));
    if (job.rank < busy_ranks) {
      const ht_tensor w = whole(shards, HT_SHARD_VALUE), dw = whole(shards, HT_SHARD_GRADIENT);
      const ht_tensor target = floats(targets[done + job.rank], 2, kRow);
      check(ht_mse_loss(&w, &target, &losses, &dw, stream));
    }
    check(ht_shards_reduce_gradients(shards, 0, busy_ranks, stream));
    check(ht_shards_release(shards, 0, stream));
  }

  int64_t first = 0, count = 0;
  const ht_tensor norms = floats(&norm, 0, NULL), rates = floats(&rate, 0, NULL);
  const ht_tensor steps = {.data = &step, .device = rates.device, .dtype = HT_INT64};
  check(ht_shards_finish_gradients(shards, NULL, stream));
  check(ht_shards_gradient_norm(shards, NULL, &norms, stream));
  check(ht_shards_range(shards, 0, job.rank, &first, &count));
  const ht_adamw_tensors own = {.parameter = local(shards, HT_SHARD_VALUE, &count),
                                .gradient = local(shards, HT_SHARD_GRADIENT, &count),
                                .first_moment = local(shards, HT_SHARD_STATE, &count),
                                .second_moment = local(shards, HT_SHARD_STATE + 1, &count)};
  const ht_adamw_args adamw = {.struct_size = sizeof adamw,
                               .count = 1,
                               .tensors = &own,
                               .rate = &rates,
                               .step = &steps,
                               .beta1 = 0.9,
                               .beta2 = 0.999};
  check(ht_adamw_step(&adamw, stream));

  check(ht_shards_acquire(shards, 0, stream));
  const ht_tensor value = whole(shards, HT_SHARD_VALUE), copy = floats(result, 2, kRow);
  check(ht_copy(&value, &copy, stream));
  check(ht_stream_sync(stream));
  if (job.rank == 0) {
    printf("%.9g\n", norm);
    for (int i = 0; i < kElements; ++i) printf("%.9g\n", result[i]);
  }

  check(ht_shards_destroy(shards));
  check(ht_stream_destroy(stream));
  return ht_group_destroy(group);
}

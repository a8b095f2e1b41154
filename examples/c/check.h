/* What the examples share. */
#ifndef EXAMPLES_CHECK_H
#define EXAMPLES_CHECK_H

#include <halotile/halotile.h>
#include <stdio.h>
#include <stdlib.h>

static inline void check(ht_status status) {
  if (status == HT_OK) return;
  fprintf(stderr, "%s\n", ht_last_error());
  exit(1);
}

/* A dense fp32 tensor on the CPU. */
static inline ht_tensor floats(void* data, int32_t rank, const int64_t* shape) {
  const ht_tensor tensor = {data, {HT_DEVICE_CPU, 0}, rank, HT_FLOAT32, shape, NULL, 0};
  return tensor;
}

/* The ranks that torchrun, mpirun or srun has started, or else this one alone. */
static inline ht_group* join(ht_launcher_info* launcher) {
  launcher->struct_size = sizeof *launcher;
  check(ht_launcher_read(launcher));
  const ht_group_desc desc = {.struct_size = sizeof desc,
                              .rank = launcher->rank,
                              .size = launcher->size,
                              .name = launcher->name,
                              .address = launcher->address,
                              .token = launcher->token};
  ht_group* group = NULL;
  check(ht_group_create(&desc, &group));
  return group;
}

#endif

/* Groups of ranks: joining, leaving, and knowing who is still there.
 *
 * No call hangs. If a rank dies, freezes, leaves, is too late or makes a different call, the
 * whole job fails, with a message that names it: the streams that wait for a collective fail,
 * and every later call on any of the job's groups returns that failure. The outputs of a failed
 * collective are undefined on the CPU. On a GPU they are filled with NaN, or all bits set. */
#ifndef HALOTILE_GROUP_H
#define HALOTILE_GROUP_H

#include "halotile/memory.h"
#include "halotile/stream.h"

enum { HT_MAX_GROUP_SIZE = 1024 };

typedef struct ht_group ht_group;

/* Gets warnings about late ranks, with HT_OK, and the job's failure once; but nothing in a job of
 * one rank, and no failure of ht_group_create. One thread of the library calls it, and the message
 * lasts until it returns. Destroying the job's last handle waits for that, so do not hold a lock
 * there that the listener takes. */
typedef void (*ht_group_listener)(ht_status status, const char* message, void* data);

/* size, settings, the device's type, use_gloo, inexact and buffer_bytes must agree on all ranks. */
typedef struct ht_group_desc {
  uint32_t struct_size;
  int32_t rank;
  int32_t size; /* 1 to HT_MAX_GROUP_SIZE; default: 1, which needs neither name nor address */
  /* For ranks on one host: up to 64 bytes that they share and no other job there is using.
   * Only processes of the same user are admitted, and no TCP port is opened. */
  const char* name;
  /* Or "host:port", with [brackets] around an IPv6 number. Rank 0 listens there until all have
   * joined, and admits only those with its token, of 1 to 256 bytes. Nothing is encrypted. */
  const char *address, *token;
  /* Optional: up to 4,096 bytes of lines, such as "seed=3", that must be the same on all ranks. */
  const char* settings;
  /* The rank's GPU, for collectives on its streams, through NCCL. Ranks in separate processes may
   * share one, which is slow and sets NCCL_HOSTID. Default: none. CPU streams work either way,
   * through shared memory on one host, and through Gloo between hosts. */
  ht_device device;
  int32_t use_gloo; /* a test mode: if not 0, even on one host */
  /* If not 0, NCCL may add in an order of its own, and round each partial sum. */
  int32_t inexact;
  /* The memory through which a reduction passes, 4 KiB a rank or more. Default: 256 KiB a rank
   * for shared memory, 2 MiB for Gloo and 32 MiB on a GPU, up to 64 MiB in all. */
  int64_t buffer_bytes;
  /* Each of these defaults to its variable, such as $HALOTILE_LATE_SECONDS, if that is set. Rank
   * 0's hold for all. */
  double join_seconds;        /* for all to arrive; default: 60 by name, 300 by address */
  double heartbeat_seconds;   /* of silence, after which a rank is frozen; default: 60 */
  double warning_seconds;     /* between warnings about a late rank; default: 60 */
  double late_seconds;        /* to wait for a live rank's call; default: 1800 */
  ht_group_listener listener; /* optional */
  void* listener_data;
  const ht_allocator* allocator; /* optional; copied */
} ht_group_desc;

/* What a launcher's variables say: those of torchrun, Open MPI or Slurm's srun, in that order.
 * $HALOTILE_ADDRESS and $HALOTILE_TOKEN replace what it would choose. */
typedef struct ht_launcher_info {
  uint32_t struct_size;
  int32_t rank, size; /* 0 of 1 if there is no launcher */
  /* Among this host's ranks. Take GPU local_rank, modulo the number of GPUs. The size is a hint
   * for sharing out the processors, and is 1 if the launcher does not say. */
  int32_t local_rank, local_size;
  char name[68], address[272], token[260]; /* for ht_group_desc; "" where unused */
} ht_launcher_info;

/* Fills launcher, up to its struct_size. */
HT_API ht_status ht_launcher_read(ht_launcher_info* launcher);

/* Starts a job, and returns its whole group once all have joined. Ranks may be processes or
 * threads. It may raise the process's soft limit on open files. If ranks share a GPU, it sets some
 * of NCCL's variables, so no other thread may use the environment meanwhile. */
HT_API ht_status ht_group_create(const ht_group_desc* desc, ht_group** group);

typedef struct ht_group_subset_desc {
  uint32_t struct_size;
  int32_t count;
  const int32_t* ranks; /* of the parent, in the order in which the group numbers them */
  /* Up to 64 bytes. Groups of the same ranks are one group unless their names differ, and only
   * calls in one group match. Default: the parent's. */
  const char* name;
  double late_seconds; /* for waits in this group; default: the parent's */
} ht_group_subset_desc;

/* A group of some of parent's ranks, such as a row of a mesh. Only they call this, and it waits
 * for nobody. Messages name ranks by their number in the job. It may outlive its parent. */
HT_API ht_status ht_group_subset(const ht_group* parent, const ht_group_subset_desc* desc,
                                 ht_group** group);

/* With the last of its groups, agendas, shards, plans and tapes, which may go in any order, a rank
 * waits for its collectives to finish or fail, and leaves the job. Rank 0 watches over the others,
 * so it stays while they may need that: until at most one is left, the job fails or late_seconds
 * have passed. Null is ignored. */
HT_API ht_status ht_group_destroy(ht_group* group);

/* Any thread may call the rest of this header, even while another waits. */

typedef struct ht_group_info {
  uint32_t struct_size;
  int32_t rank, size;
  const char* cpu_transport; /* "shm" or "gloo"; "" if there is none */
  const char* gpu_transport; /* "nccl" or "" */
} ht_group_info;

/* Fills info, up to its struct_size. The strings last for ever. */
HT_API ht_status ht_group_describe(const ht_group* group, ht_group_info* info);

/* The job's failure, if it has one yet. */
HT_API ht_status ht_group_check(const ht_group* group);

/* Gives up: fails the job on all ranks, with this rank's number and reason. */
HT_API ht_status ht_group_abort(ht_group* group, const char* reason);

/* Declares long work, such as "precomputing embeddings": the others then wait for this rank as
 * long as its heart beats, and their warnings say why. Null ends it. */
HT_API ht_status ht_group_busy(ht_group* group, const char* work);

/* Says where this rank is, such as "step 120", for messages about the calls that follow. Here and
 * above, long text is cut. */
HT_API ht_status ht_group_mark(ht_group* group, const char* place);

/* This rank's last 64 calls in the job, a line each. Sets *bytes to the length of the text, and
 * writes as much of it as capacity allows, with no final zero. text is optional if that is 0. */
HT_API ht_status ht_group_history(const ht_group* group, char* text, size_t capacity,
                                  size_t* bytes);

#endif

/* The exact VAE: diffusers' AutoencoderKL, AutoencoderDC and AutoencoderKLWan, in bounded memory
 * and on any number of ranks. Forward has the same bits for every limit, band, chunk and rank
 * count; backward agrees to rounding.
 *
 * Tensors have PyTorch's logical shapes, [N,C,H,W] or [N,C,T,H,W], and each its own float dtype
 * and any strides. Latents are unscaled. An encoder with a posterior gives its mean, then its
 * log-variance, along C.
 *
 * Unlike an op, a call here takes memory, and returns only when its work is done. */
#ifndef HALOTILE_VAE_H
#define HALOTILE_VAE_H

#include "halotile/group.h"
#include "halotile/memory.h"

typedef struct ht_vae ht_vae;           /* an architecture, without weights */
typedef struct ht_vae_plan ht_vae_plan; /* a schedule for one half of it, at one size */
typedef struct ht_vae_tape ht_vae_tape; /* what a forward pass keeps for its backward */

/* A JSON value. A string, number or boolean is `text`, without quotes. A list or an object has
 * `items`, which is not null even if count is 0. Null has neither. Booleans are "true" or "false".
 * There are at most 4,096 items. */
typedef struct ht_vae_config {
  const char* key; /* within an object */
  const char* text;
  const struct ht_vae_config* items;
  int64_t count;
} ht_vae_config;

/* From the object in a diffusers config.json, which must have "_class_name". An option that is
 * not implemented is HT_UNSUPPORTED, by name. */
HT_API ht_status ht_vae_create(const ht_vae_config* config, ht_vae** vae);

/* Its plans stay usable. Null is ignored. */
HT_API ht_status ht_vae_destroy(ht_vae* vae);

typedef struct ht_vae_info {
  uint32_t struct_size;
  int32_t is_video;
  int32_t weight_count;
  int64_t input_channels, output_channels; /* of pixels */
  int64_t latent_channels;
  int64_t scale;      /* pixels along a latent's side */
  int64_t time_scale; /* T latent frames stand for 1 + (T - 1) * time_scale frames */
} ht_vae_info;

/* Fills info, up to its struct_size. */
HT_API ht_status ht_vae_describe(const ht_vae* vae, ht_vae_info* info);

typedef struct ht_vae_weight_info {
  uint32_t struct_size;
  int32_t encodes;  /* 0 if it is the decoder's */
  const char* name; /* in diffusers; lasts as long as the VAE */
  int32_t rank;
  int64_t shape[HT_MAX_RANK];
} ht_vae_weight_info;

HT_API ht_status ht_vae_weight_describe(const ht_vae* vae, int32_t index, ht_vae_weight_info* info);

/* Knows the attention names of older files too. Refuses a name that the model lacks. */
HT_API ht_status ht_vae_weight_find(const ht_vae* vae, const char* name, int32_t* index);

/* Where what does not fit may go. Spilling runs beside the computation. */
typedef int32_t ht_spill;
enum {
  HT_SPILL_NOWHERE = 0,
  HT_SPILL_TO_HOST = 1, /* pinned memory for a GPU; it does not count against the limit */
  HT_SPILL_TO_FILE = 2
};

typedef struct ht_vae_plan_desc {
  uint32_t struct_size;
  int32_t encodes;        /* 0 decodes */
  const ht_tensor* input; /* only its shape is read; H, W and T must fit the scales exactly */
  ht_dtype dtype;         /* of the computation; default: fp32 */
  /* The most that a rank takes of the stream's device, beyond the caller's own tensors.
   * Default: no limit. One that cannot be met is HT_OUT_OF_MEMORY, with the amount needed. */
  int64_t memory_bytes;
  ht_spill spill;
  int64_t spill_bytes; /* the most, for a rank; default: no limit */
  /* Latent rows in a band, and latent frames that go through a band together. Default: the
   * fastest that fit. */
  int64_t band_rows, chunk_frames;
  /* What backward is to give: the input's gradient if not 0, and that of each weight whose entry
   * is not 0. weight_gradients is optional, and has an entry a weight. */
  int32_t input_gradient;
  const uint8_t* weight_gradients;
  /* Optional. Its ranks plan and run together, with the same weights and the same whole input,
   * and each gets the whole result. They form a mesh, in which `spatial` ranks share each
   * sample's rows, and the samples are dealt among the size / spatial such sets. Default: the
   * divisor of the size that finishes soonest inside the limit. */
  ht_group* group;
  int32_t spatial;
  int32_t only_rank_0;           /* if not 0, the other ranks get no y or dx, and may pass null */
  const ht_allocator* allocator; /* optional; copied */
} ht_vae_plan_desc;

/* Weighs band sizes, recomputing and spilling, and takes the fastest schedule that fits. It serves
 * any stream with this one's device, threads, instruction set and tuning. A plan holds no device
 * memory. With a group, this and the passes are collective. */
HT_API ht_status ht_vae_plan_create(const ht_vae* vae, const ht_vae_plan_desc* desc,
                                    ht_stream* stream, ht_vae_plan** plan);

/* A plan, and each of its tapes, counts as one of the rank's groups. Null is ignored. */
HT_API ht_status ht_vae_plan_destroy(ht_vae_plan* plan);

/* For this rank, and for forward and backward together. */
typedef struct ht_vae_plan_info {
  uint32_t struct_size;
  int32_t output_rank;
  int64_t output_shape[HT_MAX_RANK];
  int64_t memory_bytes, spill_bytes; /* exactly what a run takes */
  int64_t bands;                     /* at the finest level */
  int64_t chunk_frames;
  int32_t spatial;
  double multiply_adds; /* by the plain formulas, with those that are done again */
} ht_vae_plan_info;

HT_API ht_status ht_vae_plan_describe(const ht_vae_plan* plan, ht_vae_plan_info* info);

/* Called on the caller's thread, up to 100 times a pass, with the share that is done. Any result
 * but 0 stops the pass on all ranks with HT_CANCELLED, and leaves the group usable. */
typedef int32_t (*ht_progress)(double done, void* data);

/* Beside a GPU's stream, x, y, dy and dx may be on the CPU, so that a long video takes no room on
 * the card. Their rows must then be dense, with channels first or last. */
typedef struct ht_vae_args {
  uint32_t struct_size;
  /* An entry a weight; those of the other half are not read. A shape may differ from the listed
   * one in trailing sizes of 1. A GPU is spared a copy of filters that are channels-last. */
  const ht_tensor* weights;
  const ht_tensor* x;
  const ht_tensor* y;  /* forward's output */
  const ht_tensor* dy; /* backward's input; the same on all ranks */
  /* Backward's outputs, as the plan asked for, overwritten. gradients is like weights; each is
   * fp32, has no gaps, and is laid out alike on all ranks. */
  const ht_tensor *dx, *gradients;
  /* If the plan spills to a file: a descriptor above 2, open to read and write but not to append,
   * which is duplicated. Its first spill_bytes are overwritten, and are the tape's until that is
   * destroyed. */
  int32_t scratch_file;
  ht_progress progress; /* optional */
  void* progress_data;
} ht_vae_args;

/* NaN or infinity in x or y is HT_NOT_FINITE, and ranks whose tensors are seen to differ get
 * HT_RANK_MISMATCH. Those leave a group usable, as a wrong argument does; any other failure of one
 * rank fails the job. tape is optional, and holds the plan's memory until it is destroyed, even
 * past backward. It may outlive its plan. */
HT_API ht_status ht_vae_forward(const ht_vae_plan* plan, const ht_vae_args* args, ht_stream* stream,
                                ht_vae_tape** tape);

/* Takes forward's weights and x. A tape serves once; without one, forward runs again first. dy
 * and the gradients are not checked for NaN. */
HT_API ht_status ht_vae_backward(const ht_vae_plan* plan, const ht_vae_args* args,
                                 ht_vae_tape* tape, ht_stream* stream);

/* Null is ignored. */
HT_API ht_status ht_vae_tape_destroy(ht_vae_tape* tape);

#endif

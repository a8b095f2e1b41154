/* An image, a video or a sequence that is cut among the ranks of a group.
 *
 * counts has an entry a rank: the length of its part along the dimension that is cut. It is the
 * same on all ranks, and may hold zeros. Parts follow each other in rank order. Tensors may have
 * any strides. Each op here is collective, as in collectives.h; a _workspace query is not. */
#ifndef HALOTILE_SPATIAL_H
#define HALOTILE_SPATIAL_H

#include "halotile/attention.h"
#include "halotile/collectives.h"
#include "halotile/conv.h"
#include "halotile/group_norm.h"

/* Forward: padded = part, between the `before` slices that precede it along `dim` and the `after`
 * that follow, from however many ranks hold those.
 * Backward: part = the gradient of part, given that of padded. Each halo's is added to its
 * owner's, in fp32 and in rank order. That needs floats. */
typedef struct ht_halo_args {
  uint32_t struct_size;
  int32_t dim;
  int64_t before, after;
  /* If not 0, what lies past the ends of the whole is zero. Otherwise padded stops there. */
  int32_t zero_pads;
  const ht_tensor *part, *padded;
} ht_halo_args;

HT_API ht_status ht_halo_forward_workspace(const ht_halo_args* args, const ht_group* group,
                                           const int64_t* counts, const ht_stream* stream,
                                           size_t* bytes);
HT_API ht_status ht_halo_forward(const ht_halo_args* args, ht_group* group, const int64_t* counts,
                                 ht_workspace workspace, ht_stream* stream);
HT_API ht_status ht_halo_backward_workspace(const ht_halo_args* args, const ht_group* group,
                                            const int64_t* counts, const ht_stream* stream,
                                            size_t* bytes);
HT_API ht_status ht_halo_backward(const ht_halo_args* args, ht_group* group, const int64_t* counts,
                                  ht_workspace workspace, ht_stream* stream);

/* The rest give each rank its part of what one rank would compute from the whole. The gradients
 * of weights and biases are summed over the group, so all ranks get the whole of each. They
 * must ask for the same gradients. */

/* Convolution cut along H, with the whole's bits forward. The desc has the whole image's padding,
 * and neither a band nor upsample. Output row p goes to the rank that holds input row
 * p * stride_h, or else the last row; this query gives the counts that follow from that. */
HT_API ht_status ht_sharded_conv2d_rows(const ht_conv2d_desc* desc, int64_t kernel_height,
                                        const ht_group* group, const int64_t* counts,
                                        int64_t* output_counts);
HT_API ht_status ht_sharded_conv2d_forward_workspace(const ht_conv2d_forward_args* args,
                                                     const ht_group* group, const int64_t* counts,
                                                     const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_sharded_conv2d_forward(const ht_conv2d_forward_args* args, ht_group* group,
                                           const int64_t* counts, ht_workspace workspace,
                                           ht_stream* stream);
HT_API ht_status ht_sharded_conv2d_backward_workspace(const ht_conv2d_backward_args* args,
                                                      const ht_group* group, const int64_t* counts,
                                                      const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_sharded_conv2d_backward(const ht_conv2d_backward_args* args, ht_group* group,
                                            const int64_t* counts, ht_workspace workspace,
                                            ht_stream* stream);

/* GroupNorm cut along H, with the whole's bits forward. Backward takes no sums or whole_sums. */
HT_API ht_status ht_sharded_group_norm_forward_workspace(const ht_group_norm_forward_args* args,
                                                         const ht_group* group,
                                                         const int64_t* counts,
                                                         const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_sharded_group_norm_forward(const ht_group_norm_forward_args* args,
                                               ht_group* group, const int64_t* counts,
                                               ht_workspace workspace, ht_stream* stream);
HT_API ht_status ht_sharded_group_norm_backward_workspace(const ht_group_norm_backward_args* args,
                                                          const ht_group* group,
                                                          const int64_t* counts,
                                                          const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_sharded_group_norm_backward(const ht_group_norm_backward_args* args,
                                                ht_group* group, const int64_t* counts,
                                                ht_workspace workspace, ht_stream* stream);

/* Attention with k and v cut by counts. A rank may have any queries, unless it is causal: then
 * they are cut like the keys. A mask covers the rank's queries and all keys. The workspace holds
 * all of k and v, and in backward their gradients too. */
HT_API ht_status ht_sharded_attention_forward_workspace(const ht_attention_forward_args* args,
                                                        const ht_group* group,
                                                        const int64_t* counts,
                                                        const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_sharded_attention_forward(const ht_attention_forward_args* args,
                                              ht_group* group, const int64_t* counts,
                                              ht_workspace workspace, ht_stream* stream);
HT_API ht_status ht_sharded_attention_backward_workspace(const ht_attention_backward_args* args,
                                                         const ht_group* group,
                                                         const int64_t* counts,
                                                         const ht_stream* stream, size_t* bytes);
HT_API ht_status ht_sharded_attention_backward(const ht_attention_backward_args* args,
                                               ht_group* group, const int64_t* counts,
                                               ht_workspace workspace, ht_stream* stream);

#endif

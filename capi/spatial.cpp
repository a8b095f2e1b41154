// Entry points of spatial.h.
#include "capi/handles.hpp"
#include "comm/spatial/sharded_ops.hpp"
#include "runtime/sized_struct.hpp"

using ht::guard;
using ht::Pipeline;
using ht::required;

namespace {

template <class Args>
Pipeline::Recipe recipe_of(void (*op)(const Args&, Pipeline&), const Args* args) {
  return [op, read = ht::read_struct(args, "args")](Pipeline& pipeline) { op(read, pipeline); };
}

}  // namespace

#define HT_DEFINE_SPATIAL_OP(NAME, Args)                                                          \
  ht_status ht_##NAME##_workspace(const Args* args, const ht_group* group, const int64_t* counts, \
                                  const ht_stream* stream, size_t* bytes) {                       \
    return guard(__func__, [&] {                                                                  \
      required(bytes, "bytes") =                                                                  \
          Pipeline::measure(recipe_of(ht::NAME, args), required(group, "group"), counts,          \
                            required(stream, "stream"));                                          \
    });                                                                                           \
  }                                                                                               \
  ht_status ht_##NAME(const Args* args, ht_group* group, const int64_t* counts,                   \
                      ht_workspace workspace, ht_stream* stream) {                                \
    return guard(__func__, [&] {                                                                  \
      Pipeline::run(recipe_of(ht::NAME, args), required(group, "group"), counts, workspace,       \
                    required(stream, "stream"));                                                  \
    });                                                                                           \
  }

HT_DEFINE_SPATIAL_OP(halo_forward, ht_halo_args)
HT_DEFINE_SPATIAL_OP(halo_backward, ht_halo_args)
HT_DEFINE_SPATIAL_OP(sharded_conv2d_forward, ht_conv2d_forward_args)
HT_DEFINE_SPATIAL_OP(sharded_conv2d_backward, ht_conv2d_backward_args)
HT_DEFINE_SPATIAL_OP(sharded_group_norm_forward, ht_group_norm_forward_args)
HT_DEFINE_SPATIAL_OP(sharded_group_norm_backward, ht_group_norm_backward_args)
HT_DEFINE_SPATIAL_OP(sharded_attention_forward, ht_attention_forward_args)
HT_DEFINE_SPATIAL_OP(sharded_attention_backward, ht_attention_backward_args)

ht_status ht_sharded_conv2d_rows(const ht_conv2d_desc* desc, int64_t kernel_height,
                                 const ht_group* group, const int64_t* counts,
                                 int64_t* output_counts) {
  return guard(__func__, [&] {
    required(output_counts, "output_counts");
    const ht::Partition outputs = ht::conv2d_output_parts(
        desc, kernel_height, ht::check_counts(counts, required(group, "group")));
    for (int rank = 0; rank < outputs.size(); ++rank) output_counts[rank] = outputs[rank].count;
  });
}

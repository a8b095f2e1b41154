// The recipes of the ops in spatial.h.
#pragma once

#include "comm/spatial/halo.hpp"

namespace ht {

// Which rows of the output each rank computes.
Partition conv2d_output_parts(const ht_conv2d_desc* desc, int64_t kernel_height,
                              const Partition& input_parts);
void sharded_conv2d_forward(const ht_conv2d_forward_args& args, Pipeline& pipeline);
void sharded_conv2d_backward(const ht_conv2d_backward_args& args, Pipeline& pipeline);

void sharded_group_norm_forward(const ht_group_norm_forward_args& args, Pipeline& pipeline);
void sharded_group_norm_backward(const ht_group_norm_backward_args& args, Pipeline& pipeline);

void sharded_attention_forward(const ht_attention_forward_args& args, Pipeline& pipeline);
void sharded_attention_backward(const ht_attention_backward_args& args, Pipeline& pipeline);

// A gradient that all ranks add to. Each computes its share in fp32, so that the sum is rounded
// once.
struct SharedGradient {
  View wanted, share;  // both absent if it is not asked for

  SharedGradient(Pipeline& pipeline, const ht_tensor* given, const char* name, const View& x)
      : wanted(pipeline.operands().optional_output(given, name)),
        share(wanted ? pipeline.scratch(DType::f32, wanted.dims()) : View{}) {
    require_same_dtype_or_f32(wanted, x);
  }
  void deliver(Pipeline& pipeline) const {
    if (wanted) pipeline.copy(share, wanted);
  }
};

}  // namespace ht

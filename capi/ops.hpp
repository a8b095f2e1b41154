// The kernels' planners, and how a plan is sized and queued.
#pragma once

#include "capi/boundary.hpp"
#include "kernels/adamw/adamw.hpp"
#include "kernels/attention/attention.hpp"
#include "kernels/conv/conv.hpp"
#include "kernels/conv3d/conv3d.hpp"
#include "kernels/elementwise/elementwise.hpp"
#include "kernels/embedding/embedding.hpp"
#include "kernels/gemm/gemm.hpp"
#include "kernels/group_norm/group_norm.hpp"
#include "kernels/layer_norm/layer_norm.hpp"
#include "kernels/linear_attention/linear_attention.hpp"
#include "kernels/random/random.hpp"
#include "kernels/reduce/reduce.hpp"

// Calls DO(NAME, its args) for each op that is planned by ht::plan_NAME and takes a workspace.
// clang-format off
#define HT_FOR_EACH_OP_WITH_WORKSPACE(DO) \
  DO(attention_forward, ht_attention_forward_args) \
  DO(attention_backward, ht_attention_backward_args) \
  DO(conv2d_forward, ht_conv2d_forward_args) \
  DO(conv2d_backward, ht_conv2d_backward_args) \
  DO(conv3d_forward, ht_conv3d_forward_args) \
  DO(conv3d_backward, ht_conv3d_backward_args) \
  DO(glu_forward, ht_glu_forward_args) \
  DO(glu_backward, ht_glu_backward_args) \
  DO(group_norm_forward, ht_group_norm_forward_args) \
  DO(group_norm_backward, ht_group_norm_backward_args) \
  DO(layer_norm_forward, ht_layer_norm_forward_args) \
  DO(layer_norm_backward, ht_layer_norm_backward_args) \
  DO(linear_attention_forward, ht_linear_attention_forward_args) \
  DO(linear_attention_backward, ht_linear_attention_backward_args) \
  DO(group_norm_apply, ht_group_norm_forward_args) \
  DO(gemm, ht_gemm_args) \
  DO(channel_sums, ht_channel_sums_args)
// clang-format on

namespace ht {

// With room to align whatever address the caller passes.
inline size_t public_size(const Plan& plan) {
  return plan.workspace_bytes() == 0 ? 0 : plan.workspace_bytes() + kAlignment - 1;
}

inline void report_choices(std::string_view op, const Plan& plan, const Stream& stream) {
  for (const Choice& choice : plan.choices()) stream.tuning().report(choice);
  if (!plan.choices().empty()) return;
  if (op.starts_with("ht_")) op.remove_prefix(3);
  const std::string kernel(stream.is_gpu() ? name_of(Kernel::sm80) : name_of(stream.cpu().isa));
  stream.tuning().report({std::string(op), "", kernel, "the only one", kernel});
}

inline void queue(const char* name, Plan plan, ht_workspace workspace, ht_stream& stream) {
  if (stream.tuning().is_watched()) report_choices(name, plan, stream);
  void* aligned = workspace.data;
  std::align(kAlignment, plan.workspace_bytes(), aligned, workspace.bytes);
  ht_range_push(name, &stream);
  const std::unique_ptr<ht_stream, decltype(&ht_range_pop)> range(&stream, ht_range_pop);
  stream.launch([plan = std::move(plan), aligned] { plan.run(static_cast<std::byte*>(aligned)); });
}

}  // namespace ht

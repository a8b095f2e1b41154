#pragma once

#include "halotile/group_norm.h"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_group_norm_forward(const ht_group_norm_forward_args& args, Operands& operands,
                             const Stream& stream);
Plan plan_group_norm_row_stats(const ht_group_norm_desc* desc, const ht_tensor* x,
                               const ht_tensor* row_stats, Operands& operands,
                               const Stream& stream);
Plan plan_group_norm_merge_stats(const ht_group_norm_desc* desc, const ht_tensor* row_stats,
                                 int64_t row_elements, const ht_tensor* stats, Operands& operands,
                                 const Stream& stream);
Plan plan_group_norm_apply(const ht_group_norm_forward_args& args, Operands& operands,
                           const Stream& stream);
Plan plan_group_norm_backward(const ht_group_norm_backward_args& args, Operands& operands,
                              const Stream& stream);

// What forward and backward both start from.
struct GroupNorm {
  ht_group_norm_desc desc;
  View x, weight, bias, stats;
};

struct GroupNormForward {
  GroupNorm norm;
  View y;
  bool stats_given;
};
Plan plan_on_cpu(const GroupNormForward& op, Cpu cpu);

struct GroupNormRowStats {
  View x, row_stats;
};
Plan plan_on_cpu(const GroupNormRowStats& op, Cpu cpu);

struct GroupNormMerge {
  View row_stats, stats;
  int64_t row_elements;
  float eps;
};
Plan plan_on_cpu(const GroupNormMerge& op, Cpu cpu);

struct GroupNormBackward {
  GroupNorm norm;
  View dy, dx_residual, dx, dweight, dbias, sums, whole_sums;
  int64_t whole_height;
};
Plan plan_on_cpu(const GroupNormBackward& op, Cpu cpu);

}  // namespace ht

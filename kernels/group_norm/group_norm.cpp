#include "kernels/group_norm/group_norm.hpp"

#include "kernels/dispatch.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {
namespace {

ht_group_norm_desc read_desc(const ht_group_norm_desc* given) {
  ht_group_norm_desc desc = read_struct(given, "desc");
  require_range("groups", desc.groups, 1, INT32_MAX);
  require_range("activation", desc.activation, HT_ACTIVATION_NONE, HT_ACTIVATION_SILU);
  desc.eps = positive_or("eps", desc.eps, 1e-5F);
  return desc;
}

void check_input(const View& x, const ht_group_norm_desc& desc) {
  require_rank(x, 4, "[N,H,W,C]");
  require_float(x);
  if (x.shape[3] % desc.groups != 0)
    refuse("x is ", x.dims(), " ([N,H,W,C]), and groups = ", desc.groups, " does not divide its ",
           x.shape[3], " channels; if x is channels-first, permute its shape and strides");
  if (x.shape[2] == 0 || x.shape[3] == 0)
    refuse("x is ", x.dims(), " ([N,H,W,C]), but its rows need at least one pixel and channel");
}

void check_per_channel(const View& view, const View& x) {
  require_shape(view, {x.shape[3]}, "[C]");
  require_same_dtype_or_f32(view, x);
}

void check_like_input(const View& view, const View& x) {
  require_same_shape(view, x);
  require_same_dtype(view, x);
}

void check_stats(const View& stats, int64_t samples, int64_t groups) {
  require_shape(stats, {samples, groups, 2}, "[N,groups,2]");
  require_dtype(stats, DType::f32);
}

template <class Args>
GroupNorm check_norm(const Args& args, Operands& operands, bool stats_given) {
  const GroupNorm norm{
      read_desc(args.desc), operands.input(args.x, "x"),
      operands.optional_input(args.weight, "weight"), operands.optional_input(args.bias, "bias"),
      stats_given ? operands.input(args.stats, "stats") : operands.output(args.stats, "stats")};
  check_input(norm.x, norm.desc);
  check_per_channel(norm.weight, norm.x);
  check_per_channel(norm.bias, norm.x);
  check_stats(norm.stats, norm.x.shape[0], norm.desc.groups);
  return norm;
}

Plan plan_forward(const ht_group_norm_forward_args& args, Operands& operands, const Stream& stream,
                  bool stats_given) {
  const GroupNorm norm = check_norm(args, operands, stats_given);
  const View y = operands.output(args.y, "y", {norm.x});
  check_like_input(y, norm.x);
  if (!stats_given && norm.x.shape[1] == 0)
    refuse("x is ", norm.x.dims(), " ([N,H,W,C]), but statistics need at least one row");
  return plan_on(stream, GroupNormForward{norm, y, stats_given});
}

}  // namespace

Plan plan_group_norm_forward(const ht_group_norm_forward_args& args, Operands& operands,
                             const Stream& stream) {
  return plan_forward(args, operands, stream, false);
}

Plan plan_group_norm_apply(const ht_group_norm_forward_args& args, Operands& operands,
                           const Stream& stream) {
  return plan_forward(args, operands, stream, true);
}

Plan plan_group_norm_row_stats(const ht_group_norm_desc* given, const ht_tensor* x,
                               const ht_tensor* row_stats, Operands& operands,
                               const Stream& stream) {
  const ht_group_norm_desc desc = read_desc(given);
  const GroupNormRowStats op{operands.input(x, "x"), operands.output(row_stats, "row_stats")};
  check_input(op.x, desc);
  require_shape(op.row_stats, {op.x.shape[0], op.x.shape[1], desc.groups, 2}, "[N,H,groups,2]");
  require_dtype(op.row_stats, DType::f32);
  return plan_on(stream, op);
}

Plan plan_group_norm_merge_stats(const ht_group_norm_desc* given, const ht_tensor* row_stats,
                                 int64_t row_elements, const ht_tensor* stats, Operands& operands,
                                 const Stream& stream) {
  const ht_group_norm_desc desc = read_desc(given);
  const GroupNormMerge op{operands.input(row_stats, "row_stats"), operands.output(stats, "stats"),
                          row_elements, desc.eps};
  const auto& shape = op.row_stats.shape;
  require_rank(op.row_stats, 4, "[N,H,groups,2]");
  require_shape(op.row_stats, {shape[0], shape[1], desc.groups, 2}, "[N,H,groups,2]");
  require_range("row_stats' row count", shape[1], 1, INT64_MAX);
  require_range("row_elements", row_elements, 1, int64_t{1} << 48);
  require_dtype(op.row_stats, DType::f32);
  check_stats(op.stats, shape[0], desc.groups);
  return plan_on(stream, op);
}

Plan plan_group_norm_backward(const ht_group_norm_backward_args& args, Operands& operands,
                              const Stream& stream) {
  GroupNormBackward op{.norm = check_norm(args, operands, true),
                       .dy = operands.input(args.dy, "dy"),
                       .dx_residual = operands.optional_input(args.dx_residual, "dx_residual"),
                       .dweight = operands.optional_output(args.dweight, "dweight"),
                       .dbias = operands.optional_output(args.dbias, "dbias"),
                       .sums = operands.optional_output(args.sums, "sums"),
                       .whole_sums = operands.optional_input(args.whole_sums, "whole_sums"),
                       .whole_height = args.whole_height};
  op.dx = operands.optional_output(args.dx, "dx", {op.dy, op.dx_residual});
  const View& x = op.norm.x;
  for (const View& view : {op.dy, op.dx_residual, op.dx}) check_like_input(view, x);
  for (const View& view : {op.dweight, op.dbias}) check_per_channel(view, x);
  for (const View& view : {op.sums, op.whole_sums}) {
    require_shape(view, {x.shape[0], x.shape[3], 2}, "[N,C,2]");
    require_dtype(view, DType::f32);
  }
  if (op.whole_sums)
    require_range("whole_height", op.whole_height, std::max<int64_t>(x.shape[1], 1), INT64_MAX);
  else if (op.whole_height != 0)
    refuse("whole_height is ", op.whole_height, ", but whole_sums is null; a band needs both");
  else
    op.whole_height = x.shape[1];
  return plan_on(stream, op);
}

}  // namespace ht

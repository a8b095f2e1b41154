// Every rank merges the statistics of all rows, in row order, so all get the whole image's bits.
#include "comm/spatial/sharded_ops.hpp"
#include "kernels/group_norm/group_norm.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {
namespace {

constexpr int kRows = 1;

template <class Args>
View check_inputs(const Args& args, Pipeline& pipeline) {
  const View x = pipeline.operands().input(args.x, "x");
  pipeline.operands().optional_input(args.weight, "weight");
  pipeline.operands().optional_input(args.bias, "bias");
  require_rank(x, 4, "[N,H,W,C]");
  pipeline.require_own_part(x, kRows);
  const ht_group_norm_desc desc = read_struct(args.desc, "desc");
  pipeline.agree_on(desc.groups, desc.eps, desc.activation);
  require_range("the sum of counts", pipeline.parts().total(), 1, INT64_MAX);
  return x;
}

}  // namespace

void sharded_group_norm_forward(const ht_group_norm_forward_args& args, Pipeline& pipeline) {
  const View x = check_inputs(args, pipeline);
  pipeline.operands().output(args.y, "y", {x});
  pipeline.operands().output(args.stats, "stats");
  const int64_t groups = read_struct(args.desc, "desc").groups;
  require_range("groups", groups, 1, x.shape[3]);

  // With rows outermost, so that each rank's are in one piece.
  const View all_rows =
      pipeline.scratch(DType::f32, {pipeline.parts().total(), x.shape[0], groups, 2});
  const View own_rows = all_rows.sliced(0, pipeline.own().first, pipeline.own().count);
  pipeline.then(plan_group_norm_row_stats, args.desc, args.x,
                pipeline.tensor(own_rows.transposed(0, kRows)));
  const std::string what = concat("sharded_group_norm (rows of ", x.shape[2], "x", x.shape[3], ")");
  widen(pipeline, reach_everything(pipeline, what.c_str(), 0), own_rows, all_rows);
  pipeline.then(plan_group_norm_merge_stats, args.desc,
                pipeline.tensor(all_rows.transposed(0, kRows)), x.shape[2] * x.shape[3] / groups,
                args.stats);
  pipeline.then(plan_group_norm_apply, args);
}

void sharded_group_norm_backward(const ht_group_norm_backward_args& args, Pipeline& pipeline) {
  if (args.sums != nullptr || args.whole_sums != nullptr || args.whole_height != 0)
    refuse("sums, whole_sums or whole_height is set, but a sharded GroupNorm finds its own");
  Operands& operands = pipeline.operands();
  const View x = check_inputs(args, pipeline);
  operands.input(args.stats, "stats");
  const View dy = operands.input(args.dy, "dy");
  const View dx_residual = operands.optional_input(args.dx_residual, "dx_residual");
  const View dx = operands.optional_output(args.dx, "dx", {dy, dx_residual});
  const SharedGradient dweight(pipeline, args.dweight, "dweight", x),
      dbias(pipeline, args.dbias, "dbias", x);
  const View sums = pipeline.scratch(DType::f32, {x.shape[0], x.shape[3], 2});

  ht_group_norm_backward_args first = args;
  first.dx = first.dx_residual = nullptr;
  first.sums = pipeline.tensor(sums);
  first.dweight = pipeline.tensor(dweight.share);
  first.dbias = pipeline.tensor(dbias.share);
  pipeline.then(plan_group_norm_backward, first);
  pipeline.sum_over_ranks("the sum of sharded_group_norm's sums, dweight and dbias,",
                          {sums, dweight.share, dbias.share});
  dweight.deliver(pipeline);
  dbias.deliver(pipeline);
  if (!dx) return;

  ht_group_norm_backward_args second = args;
  second.dweight = second.dbias = nullptr;
  second.whole_sums = first.sums;
  second.whole_height = pipeline.parts().total();
  pipeline.then(plan_group_norm_backward, second);
}

}  // namespace ht

// A rank fetches the rows that its band of the output needs, and convolves that band.
#include "comm/spatial/sharded_ops.hpp"
#include "kernels/conv/conv.hpp"
#include "kernels/conv/layer.hpp"

namespace ht {
namespace {

constexpr int kRows = 1;

struct Band {
  ht_conv2d_desc desc;
  Reach reach{"sharded_conv2d", kRows};
  View x;  // with its halos

  // Queues the fetch.
  Band(const ht_conv2d_desc* given, const View& part, const View& w, const View& y,
       Pipeline& pipeline)
      : desc(read_conv_desc(given)) {
    require_rank(part, 4, "[N,H,W,C]");
    require_rank(w, 4, "[K,R,S,C/groups]");
    require_rank(y, 4, "[N,P,Q,K]");
    pipeline.require_own_part(part, kRows);
    pipeline.agree_on(w.shape[0], w.shape[1], w.shape[2], desc.stride_h, desc.stride_w,
                      desc.pad_top, desc.pad_bottom, desc.pad_left, desc.pad_right, desc.groups,
                      desc.algorithm, desc.input_activation);
    const Partition outputs = conv2d_output_parts(given, w.shape[1], pipeline.parts());
    const int rank = pipeline.group().rank();
    if (y.shape[kRows] != outputs[rank].count)
      refuse(y.name, " is ", y.dims(), ", but rank ", rank, " computes ", outputs[rank].count,
             " rows; ask ht_sharded_conv2d_rows");

    desc.struct_size = sizeof desc;
    desc.whole_height = pipeline.parts().total();
    for (int peer = 0; peer < outputs.size(); ++peer) {
      desc.y_first_row = outputs[peer].first;
      reach.wanted.push_back(
          conv2d_input_rows(&desc, pipeline.tensor(w), outputs[peer].count, pipeline.stream()));
    }
    const Range wanted = reach.wanted[rank], own = pipeline.own();
    desc.y_first_row = outputs[rank].first;
    desc.x_first_row = wanted.first;
    x = wanted.first >= own.first && wanted.end() <= own.end()
            ? part.sliced(kRows, wanted.first - own.first, wanted.count)
            : pipeline.scratch_like(part, kRows, wanted.count);
    widen(pipeline, reach, part, x);
  }
};

}  // namespace

Partition conv2d_output_parts(const ht_conv2d_desc* given, int64_t kernel_height,
                              const Partition& input_parts) {
  const ht_conv2d_desc desc = read_conv_desc(given);
  if (desc.whole_height != 0 || desc.upsample != 0)
    refuse("whole_height is ", desc.whole_height, " and upsample is ", desc.upsample,
           ", but a sharded convolution needs both to be 0; upsample each part first");
  const int64_t height = input_parts.total(), padded = height + desc.pad_top + desc.pad_bottom;
  require_range("the sum of counts", height, 1, INT64_MAX);
  require_range("the kernel's height", kernel_height, 1, padded);
  const int64_t rows = (padded - kernel_height) / desc.stride_h + 1;
  Partition outputs;
  for (int rank = 0; rank < input_parts.size(); ++rank) {
    const int64_t end = input_parts[rank].end();
    outputs.add_part((end == height ? rows : std::min(divide_up(end, desc.stride_h), rows)) -
                     outputs.total());
  }
  return outputs;
}

void sharded_conv2d_forward(const ht_conv2d_forward_args& args, Pipeline& pipeline) {
  Operands& operands = pipeline.operands();
  const View x = operands.input(args.x, "x"), w = operands.input(args.weight, "weight");
  operands.optional_input(args.bias, "bias");
  operands.optional_input(args.sample_bias, "sample_bias");
  const View residual = operands.optional_input(args.residual, "residual");
  const Band band(args.desc, x, w, operands.output(args.y, "y", {residual}), pipeline);
  ht_conv2d_forward_args own = args;
  own.desc = &band.desc;
  own.x = pipeline.tensor(band.x);
  pipeline.then(plan_conv2d_forward, own);
}

void sharded_conv2d_backward(const ht_conv2d_backward_args& args, Pipeline& pipeline) {
  Operands& operands = pipeline.operands();
  const View x = operands.input(args.x, "x"), w = operands.input(args.weight, "weight");
  const View dy = operands.input(args.dy, "dy");
  const View dx_residual = operands.optional_input(args.dx_residual, "dx_residual");
  const View dx = operands.optional_output(args.dx, "dx", {dx_residual});
  for (const View& view : {dx, dx_residual}) {
    require_same_shape(view, x);
    require_same_dtype(view, x);
  }
  const SharedGradient dw(pipeline, args.dweight, "dweight", x),
      dbias(pipeline, args.dbias, "dbias", x),
      dsample_bias(pipeline, args.dsample_bias, "dsample_bias", x);

  const Band band(args.desc, x, w, dy, pipeline);
  const View wide_dx = dx ? pipeline.scratch(x.dtype, band.x.dims()) : View{};
  pipeline.then(plan_conv2d_backward,
                ht_conv2d_backward_args{.desc = &band.desc,
                                        .x = pipeline.tensor(band.x),
                                        .weight = args.weight,
                                        .dy = args.dy,
                                        .dx = pipeline.tensor(wide_dx),
                                        .dweight = pipeline.tensor(dw.share),
                                        .dbias = pipeline.tensor(dbias.share),
                                        .dsample_bias = pipeline.tensor(dsample_bias.share)});
  if (dx) narrow_sum(pipeline, band.reach, wide_dx, dx_residual, dx);
  pipeline.sum_over_ranks("the sum of sharded_conv2d's dweight, dbias and dsample_bias,",
                          {dw.share, dbias.share, dsample_bias.share});
  for (const SharedGradient& gradient : {dw, dbias, dsample_bias}) gradient.deliver(pipeline);
}

}  // namespace ht

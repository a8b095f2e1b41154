// A rank gathers all keys and values, and attends with its own queries. That moves the bytes of a
// ring, and keeps each query's sums in the order that one rank has.
#include "comm/spatial/sharded_ops.hpp"
#include "kernels/attention/attention.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {
namespace {

constexpr int kLength = 2;

// Keys travel with the length outermost, so that each rank's arrive in place.
View by_length(const View& view) { return view.transposed(0, kLength); }

View scratch_for_all(Pipeline& pipeline, const View& part) {
  return by_length(pipeline.scratch_like(by_length(part), 0, pipeline.parts().total()));
}

View gather(Pipeline& pipeline, const char* what, const View& part) {
  require_rank(part, 4, "[B,H,Lk,D]");
  pipeline.require_own_part(part, kLength);
  const View all = scratch_for_all(pipeline, part);
  widen(pipeline, reach_everything(pipeline, what, 0), by_length(part), by_length(all));
  return all;
}

constexpr const char *kKeys = "sharded_attention's k", *kValues = "sharded_attention's v";

// The caller's arguments, turned into those of one rank with all the keys.
template <class Args>
struct Gathered {
  Args args;
  ht_attention_desc desc;
  View k, v;

  Gathered(const Args& given, Pipeline& pipeline)
      : args(given),
        desc(read_optional_struct(given.desc, "desc")),
        k(pipeline.operands().input(given.k, "k")),
        v(pipeline.operands().input(given.v, "v")) {
    const View q = pipeline.operands().input(given.q, "q");
    pipeline.operands().optional_input(given.mask, "mask");
    require_rank(q, 4, "[B,H,Lq,D]");
    pipeline.agree_on(desc.scale, desc.causal != 0, desc.causal_offset);
    if (desc.causal != 0) {
      pipeline.require_own_part(q, kLength);
      constexpr int64_t kFarthest = int64_t{1} << 60;
      desc.causal_offset =
          std::clamp(desc.causal_offset, -kFarthest, kFarthest) + pipeline.own().first;
    }
    desc.struct_size = sizeof desc;
    args.desc = &desc;
    args.k = pipeline.tensor(gather(pipeline, kKeys, k));
    args.v = pipeline.tensor(gather(pipeline, kValues, v));
  }
};

}  // namespace

void sharded_attention_forward(const ht_attention_forward_args& args, Pipeline& pipeline) {
  pipeline.operands().output(args.out, "out");
  pipeline.operands().optional_output(args.lse, "lse");
  const Gathered whole(args, pipeline);
  pipeline.then(plan_attention_forward, whole.args);
}

void sharded_attention_backward(const ht_attention_backward_args& args, Pipeline& pipeline) {
  Operands& operands = pipeline.operands();
  operands.input(args.out, "out");
  operands.input(args.lse, "lse");
  operands.input(args.dout, "dout");
  operands.output(args.dq, "dq");
  const View dk = operands.output(args.dk, "dk"), dv = operands.output(args.dv, "dv");
  Gathered whole(args, pipeline);
  for (const auto& [gradient, value] : {std::pair{dk, whole.k}, {dv, whole.v}}) {
    require_same_shape(gradient, value);
    require_same_dtype(gradient, value);
  }
  const View all_dk = scratch_for_all(pipeline, dk), all_dv = scratch_for_all(pipeline, dv);
  whole.args.dk = pipeline.tensor(all_dk);
  whole.args.dv = pipeline.tensor(all_dv);
  pipeline.then(plan_attention_backward, whole.args);
  narrow_sum(pipeline, reach_everything(pipeline, kKeys, 0), by_length(all_dk), {}, by_length(dk));
  narrow_sum(pipeline, reach_everything(pipeline, kValues, 0), by_length(all_dv), {},
             by_length(dv));
}

}  // namespace ht

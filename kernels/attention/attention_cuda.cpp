// Stages attention's tensors, and picks its kernels: never by the batch or the number of queries.
#include "kernels/attention/attention_sm90.hpp"
#include "kernels/cuda/choice.hpp"
#include "kernels/cuda/work.hpp"
#include "kernels/sm90/tensor_map.hpp"

namespace ht::cuda {
namespace {

Attention with_readable_inputs(Launcher& on, Attention op) {
  narrow(op.queries(), "the query count");
  narrow(op.keys(), "the key count");
  narrow(op.q.shape[1], "the head count");
  for (View* input : {&op.q, &op.k, &op.v}) *input = readable(on, *input);
  return op;
}

bool is_empty(const Attention& op) { return op.q.elements() == 0 || op.keys() == 0; }
bool is_wide(const Attention& op) { return widest_dim(op) > kWidestResidentHead; }
bool head_fits(const Attention& op) {
  return op.q.dtype != DType::f32 && !is_wide(op) && !is_empty(op);
}

const char* hopper_objection(const Gpu& gpu, const Attention& op) {
  if (const char* objection = sm90::objection_to(gpu, op.q.dtype)) return objection;
  if (is_empty(op)) return "the call is empty";
  if (widest_dim(op) > sm90::kWidestHead) return "it takes heads of up to 512";
  if (op.desc.causal != 0) return "it has no causal mask";
  if (op.masks_by_query) return "it takes only a mask with one row for all queries";
  if (op.mask && is_wide(op)) return "it takes a mask only for heads of up to 128";
  return op.desc.scale < 1e-20F ? "it needs a scale of 1e-20 or more" : nullptr;
}

bool takes_hopper(Launcher& on, const Attention& op, const char* pass, const char* drawback) {
  const auto describe = [&] {
    return Problem{concat(pass, " ", name_of(op.q.dtype), " heads=", op.q.shape[1], " keys=",
                          op.keys(), " dim=", op.key_dim(), " value_dim=", op.value_dim()),
                   concat("batch=", op.q.shape[0], " queries=", op.queries(), " mask=",
                          op.masks_by_query ? 2
                          : op.mask         ? 1
                                            : 0,
                          " causal=", op.desc.causal != 0)};
  };
  return choose(on, {{Kernel::sm90, hopper_objection(on.gpu(), op), drawback}, {Kernel::sm80}},
                describe) == Kernel::sm90;
}

// Backward has five products to forward's two.
Work work_of(const Launcher& on, const char* kind, const Attention& op, bool is_backward) {
  return {on,
          kind,
          bytes_held({op.q, op.k, op.v, op.out}) * (is_backward ? 2 : 1),
          op.multiply_adds() * (is_backward ? 2.5 : 1),
          {{"queries", op.queries()}, {"keys", op.keys()}, {"dim", widest_dim(op)}}};
}

void run(Launcher& on, const Attention& given) {
  Attention op = with_readable_inputs(on, given);
  op.out = writable(on, given.out);
  const bool on_hopper = takes_hopper(on, given, "attention_forward",
                                      op.keys() < 64 ? "the keys fill no tile" : nullptr);
  const Work work = work_of(on, on_hopper ? "attention_sm90" : "attention_sm80", op, false);
  if (on_hopper)
    is_wide(op) ? sm90::attend_wide(on, op) : sm90::attend(on, op);
  else
    head_fits(op) ? attend_resident(on, op) : attend_streamed(on, op);
  write_back(on, op.out, given.out);
}

// Hopper's backward has a tile for each 128 keys of a head, while sm_80's also splits the queries.
const char* backward_drawback(const Attention& op) {
  const bool few = is_wide(op)
                       ? op.keys() < 64
                       : op.keys() <= 128 || (op.keys() <= 512 && op.q.shape[1] * op.keys() < 4096);
  return few ? "so few keys would leave it short of tiles" : nullptr;
}

void run(Launcher& on, const AttentionBackward& given) {
  AttentionBackward op{with_readable_inputs(on, given.forward), readable(on, given.dout),
                       writable(on, given.dq), writable(on, given.dk), writable(on, given.dv)};
  op.forward.out = readable(on, given.forward.out);
  const bool on_hopper =
      takes_hopper(on, given.forward, "attention_backward", backward_drawback(op.forward));
  const Work work = work_of(on, on_hopper ? "attention_backward_sm90" : "attention_backward_sm80",
                            op.forward, true);
  if (on_hopper)
    is_wide(op.forward) ? sm90::attend_wide_backward(on, op) : sm90::attend_backward(on, op);
  else if (head_fits(op.forward))
    attend_resident_backward(on, op, prepare_statistics(on, op));
  else
    attend_streamed_backward(on, op, prepare_statistics(on, op));
  write_back(on, op.dq, given.dq);
  write_back(on, op.dk, given.dk);
  write_back(on, op.dv, given.dv);
}

HT_RUN_ON_GPU(Attention);
HT_RUN_ON_GPU(AttentionBackward);

}  // namespace
}  // namespace ht::cuda

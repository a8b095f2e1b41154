// Stages attention's tensors, and picks its kernels: never by the batch or the number of queries.
#include "kernels/attention/attention_cuda.hpp"

namespace ht::cuda {
namespace {

Attention with_readable_inputs(Launcher& on, Attention op) {
  narrow(op.queries(), "the query count");
  narrow(op.keys(), "the key count");
  narrow(op.q.shape[1], "the head count");
  for (View* input : {&op.q, &op.k, &op.v}) *input = readable(on, *input);
  return op;
}

bool head_fits(const Attention& op) {
  return op.q.dtype != DType::f32 && widest_dim(op) <= kWidestResidentHead && op.keys() > 0 &&
         op.queries() > 0;
}

void run(Launcher& on, const Attention& given) {
  Attention op = with_readable_inputs(on, given);
  op.out = writable(on, given.out);
  head_fits(op) ? attend_resident(on, op) : attend_streamed(on, op);
  write_back(on, op.out, given.out);
}

void run(Launcher& on, const AttentionBackward& given) {
  AttentionBackward op{with_readable_inputs(on, given.forward), readable(on, given.dout),
                       writable(on, given.dq), writable(on, given.dk), writable(on, given.dv)};
  op.forward.out = readable(on, given.forward.out);
  const float2* statistics = prepare_statistics(on, op);
  if (head_fits(op.forward))
    attend_resident_backward(on, op, statistics);
  else
    attend_streamed_backward(on, op, statistics);
  write_back(on, op.dq, given.dq);
  write_back(on, op.dk, given.dk);
  write_back(on, op.dv, given.dv);
}

HT_RUN_ON_GPU(Attention);
HT_RUN_ON_GPU(AttentionBackward);

}  // namespace
}  // namespace ht::cuda

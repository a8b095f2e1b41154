#include "kernels/random/random.hpp"

#include "kernels/dispatch.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {

Plan plan_random(const ht_random_desc* desc, const ht_tensor* sequences, const ht_tensor* y,
                 Operands& operands, const Stream& stream) {
  Random op{read_struct(desc, "desc"), operands.input(sequences, "sequences"),
            operands.output(y, "y")};
  require_range("distribution", op.desc.distribution, HT_RANDOM_NORMAL, HT_RANDOM_UNIFORM);
  require_rank(op.y, 2, "[N,E]");
  require_range("y's last dimension", op.y.shape[1], 0, int64_t{1} << 34);
  require_shape(op.sequences, {op.y.shape[0]}, "[N]");
  require_dtype(op.sequences, DType::i64);
  require_float(op.y);
  if (op.desc.scale == 0) op.desc.scale = 1;
  return plan_on(stream, op);
}

}  // namespace ht

#include "kernels/embedding/embedding.hpp"

#include "kernels/dispatch.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {
namespace {

Plan to_plan(const Embedding& op, const Stream& stream) {
  require_rank(op.table, 2, "[V,D]");
  require_rank(op.indices, 1, "[N]");
  require_shape(op.rows, {op.indices.shape[0], op.table.shape[1]}, "[N,D]");
  require_dtype(op.indices, DType::i64);
  require_float(op.table);
  require_float(op.rows);
  return plan_on(stream, op);
}

}  // namespace

Plan plan_embedding_forward(const ht_tensor* table, const ht_tensor* indices, const ht_tensor* y,
                            Operands& operands, const Stream& stream) {
  return to_plan({operands.input(table, "table"), operands.input(indices, "indices"),
                  operands.output(y, "y"), false},
                 stream);
}

Plan plan_embedding_backward(const ht_tensor* indices, const ht_tensor* dy, const ht_tensor* dtable,
                             Operands& operands, const Stream& stream) {
  return to_plan({operands.output(dtable, "dtable"), operands.input(indices, "indices"),
                  operands.input(dy, "dy"), true},
                 stream);
}

Plan plan_timestep_embedding(const ht_timestep_embedding_desc* desc, const ht_tensor* timesteps,
                             const ht_tensor* y, Operands& operands, const Stream& stream) {
  TimestepEmbedding op{read_optional_struct(desc, "desc"), operands.input(timesteps, "timesteps"),
                       operands.output(y, "y")};
  require_rank(op.y, 2, "[N,D]");
  require_shape(op.timesteps, {op.y.shape[0]}, "[N]");
  require_dtype(op.timesteps, DType::f32);
  require_float(op.y);
  op.desc.max_period = positive_or("max_period", op.desc.max_period, 10000);
  const int64_t half = op.y.shape[1] / 2;
  if (half > 0 && !(op.desc.frequency_shift < static_cast<float>(half)))
    refuse("frequency_shift is ", op.desc.frequency_shift,
           ", but must be less than D / 2 = ", half);
  return plan_on(stream, op);
}

}  // namespace ht

#pragma once

#include "halotile/embedding.h"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_embedding_forward(const ht_tensor* table, const ht_tensor* indices, const ht_tensor* y,
                            Operands& operands, const Stream& stream);
Plan plan_embedding_backward(const ht_tensor* indices, const ht_tensor* dy, const ht_tensor* dtable,
                             Operands& operands, const Stream& stream);
Plan plan_timestep_embedding(const ht_timestep_embedding_desc* desc, const ht_tensor* timesteps,
                             const ht_tensor* y, Operands& operands, const Stream& stream);

// In backward, table and rows are the gradients.
struct Embedding {
  View table, indices, rows;
  bool backward;
};
Plan plan_on_cpu(const Embedding& op, Cpu cpu);

struct TimestepEmbedding {
  ht_timestep_embedding_desc desc;
  View timesteps, y;
};
Plan plan_on_cpu(const TimestepEmbedding& op, Cpu cpu);

}  // namespace ht

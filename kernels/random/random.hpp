#pragma once

#include "halotile/random.h"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_random(const ht_random_desc* desc, const ht_tensor* sequences, const ht_tensor* y,
                 Operands& operands, const Stream& stream);

struct Random {
  ht_random_desc desc;
  View sequences, y;
};
Plan plan_on_cpu(const Random& op, Cpu cpu);

}  // namespace ht

#pragma once

#include <vector>

#include "halotile/optimizer.h"
#include "kernels/adamw/factors.hpp"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_adamw(const ht_adamw_args& args, Operands& operands, const Stream& stream);

struct AdamW {
  struct Tensors {
    View parameter, gradient, first_moment, second_moment, average, copy;
  };
  std::vector<Tensors> tensors;
  View rate, step, gradient_scale, gradient_norm, average_decay;
  AdamWSettings settings;
};
Plan plan_on_cpu(AdamW op, Cpu cpu);

}  // namespace ht

#pragma once

#include "halotile/gemm.h"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_gemm(const ht_gemm_args& args, Operands& operands, const Stream& stream);

struct Gemm {
  View a, b, bias, residual, c;
  bool prefers_vendor = false;
};
Plan plan_on_cpu(const Gemm& gemm, Cpu cpu);

}  // namespace ht

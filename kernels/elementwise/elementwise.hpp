#pragma once

#include <vector>

#include "halotile/elementwise.h"
#include "kernels/elementwise/formula.hpp"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_copy(const ht_tensor* x, const ht_tensor* y, Operands& operands, const Stream& stream);
Plan plan_fill(float value, const ht_tensor* y, Operands& operands, const Stream& stream);
Plan plan_add(const ht_tensor* a, const ht_tensor* b, const ht_tensor* y, Operands& operands,
              const Stream& stream);
Plan plan_mix(const ht_tensor* alpha, const ht_tensor* a, const ht_tensor* beta, const ht_tensor* b,
              const ht_tensor* y, Operands& operands, const Stream& stream);
Plan plan_clamp(const ht_tensor* x, float low, float high, const ht_tensor* y, Operands& operands,
                const Stream& stream);
Plan plan_silu_forward(const ht_tensor* x, const ht_tensor* y, Operands& operands,
                       const Stream& stream);
Plan plan_silu_backward(const ht_tensor* x, const ht_tensor* dy, const ht_tensor* dx,
                        Operands& operands, const Stream& stream);
Plan plan_upsample2x_forward(const ht_tensor* x, const ht_tensor* y, Operands& operands,
                             const Stream& stream);
Plan plan_upsample2x_backward(const ht_tensor* dy, const ht_tensor* dx, Operands& operands,
                              const Stream& stream);
Plan plan_glu_forward(const ht_glu_forward_args& args, Operands& operands, const Stream& stream);
Plan plan_glu_backward(const ht_glu_backward_args& args, Operands& operands, const Stream& stream);

struct Elementwise {
  Formula formula = Formula::copy;
  std::vector<View> inputs;  // of the output's shape
  View output;
  float low = 0, high = 0;  // clamp's limits; low is also fill's value and scaled's factor

  // Leaves every view with HT_MAX_RANK dimensions: those of size 1 first, then the others in the
  // order of the output's memory, merged where all operands allow it.
  void simplify();
};
constexpr int kMaxElementwiseInputs = 32;  // on the CPU, for the slabs of a weight gradient
constexpr int kMaxGpuElementwiseInputs = 4;

Elementwise upsampling(const View& small, const View& large);
Elementwise upsampling_backward(const View& large, const View& small);

Plan plan_on_cpu(Elementwise op, Cpu cpu);
// Runs at once, on the calling thread's team.
void run_on_cpu(Elementwise op, Cpu cpu);

}  // namespace ht

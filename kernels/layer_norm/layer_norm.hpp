#pragma once

#include "halotile/layer_norm.h"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_layer_norm_forward(const ht_layer_norm_forward_args& args, Operands& operands,
                             const Stream& stream);
Plan plan_layer_norm_backward(const ht_layer_norm_backward_args& args, Operands& operands,
                              const Stream& stream);

struct LayerNorm {
  ht_layer_norm_desc desc;
  View x, branch, gate, weight, bias, scale, shift, cos, sin;
  View sum, y, stats;

  int64_t samples() const { return x.shape[0]; }
  int64_t length() const { return x.shape[1]; }
  int64_t channels() const { return x.shape[2]; }
  int64_t rows_a_position() const { return cos && length() > 0 ? length() / cos.shape[0] : 1; }
};
Plan plan_on_cpu(const LayerNorm& op, Cpu cpu);

struct LayerNormBackward {
  LayerNorm norm;
  View dy, dsum;
  View dx, dbranch, dgate, dweight, dbias, dscale, dshift;

  bool needs_sums() const { return dgate || dweight || dbias || dscale || dshift; }
};
Plan plan_on_cpu(const LayerNormBackward& op, Cpu cpu);

// What backward sums over a sample's rows, for each channel: dz, dz * n, and dsum * branch. The
// gradients of all five vectors follow from these.
enum ChannelSum { kOfDz, kOfDzTimesN, kOfGate, kChannelSums };

}  // namespace ht

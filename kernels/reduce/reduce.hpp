#pragma once

#include "halotile/reduce.h"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_channel_sums(const ht_channel_sums_args& args, Operands& operands, const Stream& stream);
Plan plan_mse_loss(const ht_tensor* prediction, const ht_tensor* target, const ht_tensor* losses,
                   const ht_tensor* dprediction, Operands& operands, const Stream& stream);

struct ChannelSums {
  View x, per_sample, total;
};
Plan plan_on_cpu(const ChannelSums& op, Cpu cpu);

struct MseLoss {
  View prediction, target, losses, dprediction;
};
Plan plan_on_cpu(const MseLoss& op, Cpu cpu);

// On a GPU: norm = |scale| times the L2 norm of some dense fp32 arrays. Each `block` elements of
// each are summed into one of block_sums, and those are then summed in fp64.
struct Norm {
  std::vector<View> parts;
  int64_t block;
  float* block_sums;
  View scale, norm;
};

// Summed in fp32 lanes: for blocks of a few thousand elements.
float sum_of_squares_on_cpu(const float* values, int64_t count, Cpu cpu);

}  // namespace ht

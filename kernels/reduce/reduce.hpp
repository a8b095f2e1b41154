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

// An L2 norm in two steps. First, the squares of each `block` elements of some arrays are summed in
// fp32, which suits a few thousand.
struct BlockSquares {
  struct Array {
    const float* values;
    int64_t count;
    float* sums;
  };
  std::vector<Array> arrays;
  int64_t block;
};
Plan plan_on_cpu(BlockSquares op, Cpu cpu);

// Then norm = |scale| times the root of their sum in fp64.
struct Root {
  const float* sums;
  int64_t count;
  View scale, norm;
};
Plan plan_on_cpu(const Root& op, Cpu cpu);

}  // namespace ht

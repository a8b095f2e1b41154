#pragma once

#include "halotile/conv3d.h"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_conv3d_forward(const ht_conv3d_forward_args& args, Operands& operands,
                         const Stream& stream);
Plan plan_conv3d_backward(const ht_conv3d_backward_args& args, Operands& operands,
                          const Stream& stream);

}  // namespace ht

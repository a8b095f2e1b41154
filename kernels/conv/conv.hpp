#pragma once

#include "halotile/conv.h"
#include "runtime/operands.hpp"
#include "runtime/plan.hpp"
#include "runtime/stream.hpp"

namespace ht {

Plan plan_conv2d_forward(const ht_conv2d_forward_args& args, Operands& operands,
                         const Stream& stream);
Plan plan_conv2d_backward(const ht_conv2d_backward_args& args, Operands& operands,
                          const Stream& stream);
Range conv2d_input_rows(const ht_conv2d_desc* desc, const ht_tensor* w, int64_t y_rows,
                        const Stream& stream);

}  // namespace ht

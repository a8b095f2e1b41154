// A plain 2D convolution over views, from which the others are built.
#pragma once

#include "halotile/conv.h"
#include "kernels/conv/correlation.hpp"
#include "runtime/stream.hpp"

namespace ht {

// With the defaults filled in.
ht_conv2d_desc read_conv_desc(const ht_conv2d_desc* given);

// `y` is the output or its gradient. The desc's upsample and input_activation are not looked at.
Correlation check_layer(const ht_conv2d_desc& desc, const View& x, const View& w, const View& y,
                        const Stream& stream);

// The input rows that `y_rows` of a band's output need. Only w's shape counts.
Range needed_rows(const ht_conv2d_desc& desc, const View& w, int64_t y_rows, const Stream& stream);

// Each is optional.
struct ConvGradients {
  View dx, dx_residual, dw, dbias, dsample_bias;
};
Plan plan_gradients(const Correlation& layer, const ConvGradients& wanted, const Stream& stream);

// The transposed convolution of the layer's y, into dx, plus the layer's biases.
Plan plan_input_gradient(const Correlation& layer, const View& dx, const View& residual,
                         const Stream& stream);

// Tells a CPU stream's watcher which engine the layer takes, and why.
void note_cpu_engine(Plan& plan, const char* op, const Correlation& layer, const Stream& stream);

}  // namespace ht

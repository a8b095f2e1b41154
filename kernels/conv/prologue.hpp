// Convolutions whose input is first activated or upsampled. The result of that is never the
// caller's to keep: backward makes it again, or does without.
#pragma once

#include "kernels/conv/layer.hpp"

namespace ht {

inline bool has_prologue(const ht_conv2d_desc& desc) {
  return desc.upsample != 0 || desc.input_activation != HT_ACTIVATION_NONE;
}

// The shape that the convolution itself takes, with no memory of its own.
View shape_after_prologue(const ht_conv2d_desc& desc, const View& x, const View& w);

// The layer's x is from shape_after_prologue.
Plan plan_with_prologue(const ht_conv2d_desc& desc, const View& x, const Correlation& layer,
                        const Stream& stream);
Plan plan_gradients_with_prologue(const ht_conv2d_desc& desc, const View& x,
                                  const Correlation& layer, const ConvGradients& wanted,
                                  const Stream& stream);

// The layer, from a band of the image before its upsampling. `offset` is the first row of the
// layer's y, less twice that of x.
Plan plan_folded(const View& x, const Correlation& layer, int64_t offset, const Stream& stream);

}  // namespace ht

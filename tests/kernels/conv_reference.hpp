#pragma once

#include "tests/support/array.hpp"

namespace ht::test {

// Strides and groups are spelled out in desc. Biases and residuals may be absent.
struct ConvInputs {
  ht_conv2d_desc desc;
  Array x, w, bias, sample_bias, residual;
  Array dy, dx_residual;
};

// y, dx, dw, dbias and dsample_bias of a whole image.
Results reference_conv(const ConvInputs& in);

}  // namespace ht::test

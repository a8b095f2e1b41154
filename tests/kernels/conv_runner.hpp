// Makes a convolution's inputs, and runs both of its passes through the C ABI.
#pragma once

#include "tests/kernels/conv_reference.hpp"
#include "tests/kernels/promises.hpp"

namespace ht::test {

struct ConvCase {
  const char* name;
  struct {
    int64_t n, h, w, c;
  } x;
  struct {
    int64_t k, r, s;
  } w;
  struct {
    int32_t top, bottom, left, right;
  } pad;
  struct {
    int32_t h = 1, w = 1;
  } stride;
  int32_t groups = 1;
  ht_conv_algorithm algorithm = HT_CONV_AUTO;
};

// A small layer for the direct, the depthwise or Winograd's engine.
ConvCase random_conv_case(Random& random);

// With every bias and residual.
ConvInputs make_conv_inputs(const ConvCase& c, ht_dtype dtype, ht_dtype bias_dtype);
inline ConvInputs make_conv_inputs(const ConvCase& c, ht_dtype dtype = HT_FLOAT32) {
  return make_conv_inputs(c, dtype, dtype);
}

// dw and the biases' gradients get `sum_dtype`; 0 means x's.
Results run_conv(const ConvInputs& in, const Stream& stream, Layouts layouts = {},
                 ht_dtype sum_dtype = 0);

}  // namespace ht::test

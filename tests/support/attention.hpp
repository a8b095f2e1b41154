// Attention's two passes on given tensors.
#pragma once

#include "tests/support/tensor.hpp"
#include "tests/support/workspace.hpp"

namespace ht::test {

struct AttentionTensors {
  Tensor q, k, v, dout, mask;
};

// Gives out, lse, dq, dk and dv, each made in the next of the layouts.
Results run_attention(const ht_attention_desc* desc, const AttentionTensors& in,
                      const Stream& stream, Layouts layouts = {});

}  // namespace ht::test

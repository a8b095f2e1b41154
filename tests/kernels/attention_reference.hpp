#pragma once

#include "tests/support/array.hpp"

namespace ht::test {

struct AttentionInputs {
  ht_attention_desc desc;
  Array q, k, v, dout;
  Array mask;  // may be absent
};

// out, lse, dq, dk and dv.
Results reference_attention(const AttentionInputs& in);

}  // namespace ht::test

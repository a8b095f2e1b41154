// Makes attention's inputs, and runs both of its passes through the C ABI.
#pragma once

#include "tests/kernels/attention_reference.hpp"
#include "tests/kernels/promises.hpp"
#include "tests/support/attention.hpp"

namespace ht::test {

// dq and dk are rounded themselves, and are worked out from the rounded output.
constexpr double kAttentionRoundings = 2;

struct AttentionCase {
  const char* name;
  int64_t batch, heads, queries, keys, dim, value_dim;
  ht_attention_desc desc;
};

AttentionInputs make_inputs(const AttentionCase& c, ht_dtype dtype);

// Hides about one score in six. True is spelled in several ways.
Array random_mask(const Shape& shape, ht_dtype dtype, Random& random);

Results run(const AttentionInputs& in, const Stream& stream, Layouts layouts = {});

}  // namespace ht::test

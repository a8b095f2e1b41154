#include "tests/kernels/attention_runner.hpp"

#include <cmath>

namespace ht::test {

AttentionInputs make_inputs(const AttentionCase& c, ht_dtype dtype) {
  Random random(c.name);
  return {sized(c.desc), random.normal({c.batch, c.heads, c.queries, c.dim}, dtype),
          random.normal({c.batch, c.heads, c.keys, c.dim}, dtype),
          random.normal({c.batch, c.heads, c.keys, c.value_dim}, dtype),
          random.normal({c.batch, c.heads, c.queries, c.value_dim}, dtype)};
}

Array random_mask(const Shape& shape, ht_dtype dtype, Random& random) {
  return random.normal(shape, HT_FLOAT32)
      .mapped([dtype](double value) {
        if (dtype == HT_BOOL) return value < -1 ? 0 : value < 0 ? 1.0 : value < 1 ? 2.0 : 255.0;
        return value < -1 ? -HUGE_VAL : value;
      })
      .rounded(dtype);
}

Results run(const AttentionInputs& in, const Stream& stream, Layouts layouts) {
  const AttentionTensors tensors{Tensor(in.q, layouts.next()), Tensor(in.k, layouts.next()),
                                 Tensor(in.v, layouts.next()), Tensor(in.dout, layouts.next()),
                                 Tensor(in.mask, layouts.next())};
  return run_attention(&in.desc, tensors, stream, layouts);
}

}  // namespace ht::test

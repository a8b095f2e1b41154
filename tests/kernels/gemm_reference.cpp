#include "tests/kernels/gemm_reference.hpp"

namespace ht::test {

Array reference_gemm(const GemmInputs& in) {
  Array c({in.a.shape[0], in.b.shape[1]});
  if (in.bias) c.add(in.bias.broadcast_to(c.shape));
  if (in.residual) c.add(in.residual);
  for (int64_t m = 0; m < c.shape[0]; ++m)
    for (int64_t k = 0; k < in.a.shape[1]; ++k)
      for (int64_t n = 0; n < c.shape[1]; ++n) c(m, n) += in.a(m, k) * in.b(k, n);
  return c;
}

}  // namespace ht::test

#include "kernels/gemm/gemm.hpp"

#include "kernels/dispatch.hpp"
#include "runtime/error.hpp"

namespace ht {

Plan plan_gemm(const ht_gemm_args& args, Operands& operands, const Stream& stream) {
  const View a = operands.input(args.a, "a");
  const View b = operands.input(args.b, "b");
  const View bias = operands.optional_input(args.bias, "bias");
  const View residual = operands.optional_input(args.residual, "residual");
  const View c = operands.output(args.c, "c", {residual});
  require_rank(a, 2, "[M,K]");
  require_rank(b, 2, "[K,N]");
  if (a.shape[1] != b.shape[0])
    refuse("a is ", a.dims(), " and b is ", b.dims(),
           ", but b needs as many rows as a has columns; ",
           "for a Linear layer's weight, swap b's shape and strides");
  require_shape(c, {a.shape[0], b.shape[1]}, "[M,N]");
  require_shape(bias, {b.shape[1]}, "[N]");
  require_same_shape(residual, c);
  require_float(a);
  require_same_dtype(b, a);
  require_same_dtype_or_f32(bias, a);
  require_same_dtype_or_f32(c, a);
  require_same_dtype(residual, c);
  return plan_on(stream, Gemm{a, b, bias, residual, c, args.prefer_vendor != 0});
}

}  // namespace ht

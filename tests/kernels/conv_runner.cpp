#include "tests/kernels/conv_runner.hpp"

#include <algorithm>

namespace ht::test {

ConvCase random_conv_case(Random& random) {
  ConvCase c{"random"};
  c.pad = {random.between(0, 3), random.between(0, 3), random.between(0, 3), random.between(0, 3)};
  c.w = {0, random.between(1, 5), random.between(1, 5)};
  c.stride = {random.between(1, 3), random.between(1, 3)};
  switch (random.between(0, 3)) {
    case 0:
      c.w = {random.between(16, 40), 3, 3};
      c.x.c = random.between(16, 40);
      c.stride = {};
      break;
    case 1:
      c.x.c = c.groups = random.between(2, 40);
      c.w.k = c.x.c * (random.coin() ? 1 : random.between(1, 3));
      break;
    default:
      c.groups = random.coin() ? 1 : random.between(2, 4);
      c.x.c = int64_t{c.groups} * random.between(1, 20);
      c.w.k = int64_t{c.groups} * random.between(1, 20);
  }
  c.x.n = random.between(1, 3);
  c.x.h = std::max<int64_t>(random.between(1, 15), c.w.r - c.pad.top - c.pad.bottom);
  c.x.w = std::max<int64_t>(random.between(1, 11), c.w.s - c.pad.left - c.pad.right);
  return c;
}

ConvInputs make_conv_inputs(const ConvCase& c, ht_dtype dtype, ht_dtype bias_dtype) {
  const Shape x{c.x.n, c.x.h, c.x.w, c.x.c};
  const Shape y{c.x.n, (c.x.h + c.pad.top + c.pad.bottom - c.w.r) / c.stride.h + 1,
                (c.x.w + c.pad.left + c.pad.right - c.w.s) / c.stride.w + 1, c.w.k};
  Random random(c.name);
  return {.desc = sized<ht_conv2d_desc>({.stride_h = c.stride.h,
                                         .stride_w = c.stride.w,
                                         .pad_top = c.pad.top,
                                         .pad_bottom = c.pad.bottom,
                                         .pad_left = c.pad.left,
                                         .pad_right = c.pad.right,
                                         .groups = c.groups,
                                         .algorithm = c.algorithm}),
          .x = random.normal(x, dtype),
          .w = random.normal({c.w.k, c.w.r, c.w.s, c.x.c / c.groups}, dtype),
          .bias = random.normal({c.w.k}, bias_dtype),
          .sample_bias = random.normal({c.x.n, c.w.k}, bias_dtype),
          .residual = random.normal(y, dtype),
          .dy = random.normal(y, dtype),
          .dx_residual = random.normal(x, dtype)};
}

Results run_conv(const ConvInputs& in, const Stream& stream, Layouts layouts, ht_dtype sum_dtype) {
  if (sum_dtype == 0) sum_dtype = in.x.dtype;
  const Tensor x(in.x, layouts.next());
  const Tensor w(in.w, layouts.next());
  const Tensor y = Tensor::like(in.dy, layouts.next());
  kConvForward.run({.desc = &in.desc,
                    .x = x,
                    .weight = w,
                    .bias = Tensor(in.bias, layouts.next()),
                    .sample_bias = Tensor(in.sample_bias, layouts.next()),
                    .residual = Tensor(in.residual, layouts.next()),
                    .y = y},
                   stream);

  const Tensor dx = Tensor::like(in.x, layouts.next());
  const Tensor dw(sum_dtype, in.w.shape, layouts.next());
  const Tensor dbias(sum_dtype, {in.w.shape[0]}, layouts.next());
  const Tensor dsample_bias(sum_dtype, {in.x.shape[0], in.w.shape[0]}, layouts.next());
  kConvBackward.run({.desc = &in.desc,
                     .x = x,
                     .weight = w,
                     .dy = Tensor(in.dy, layouts.next()),
                     .dx_residual = Tensor(in.dx_residual, layouts.next()),
                     .dx = dx,
                     .dweight = dw,
                     .dbias = dbias,
                     .dsample_bias = dsample_bias},
                    stream);
  return {{"y", y.read()},
          {"dx", dx.read()},
          {"dw", dw.read()},
          {"dbias", dbias.read()},
          {"dsample_bias", dsample_bias.read()}};
}

}  // namespace ht::test

#include "tests/kernels/conv_reference.hpp"

namespace ht::test {

Results reference_conv(const ConvInputs& in) {
  const int64_t outputs = in.w.shape[0];
  const int64_t group_inputs = in.w.shape[3];
  Array y = in.residual ? in.residual : Array(in.dy.shape);
  Array dx = in.dx_residual ? in.dx_residual : Array(in.x.shape);
  Array dw(in.w.shape);
  Array dbias({outputs});
  Array dsample_bias({in.x.shape[0], outputs});

  const auto add_terms = [&](int64_t n, int64_t p, int64_t q, int64_t k) {
    const int64_t first = k / (outputs / in.desc.groups) * group_inputs;
    const double dy = in.dy(n, p, q, k);
    double sum = (in.bias ? in.bias(k) : 0) + (in.sample_bias ? in.sample_bias(n, k) : 0);
    for (int64_t r = 0; r < in.w.shape[1]; ++r) {
      for (int64_t s = 0; s < in.w.shape[2]; ++s) {
        const int64_t row = p * in.desc.stride_h + r - in.desc.pad_top;
        const int64_t col = q * in.desc.stride_w + s - in.desc.pad_left;
        if (row < 0 || row >= in.x.shape[1] || col < 0 || col >= in.x.shape[2]) continue;
        const double* pixel = &in.x(n, row, col, first);
        const double* tap = &in.w(k, r, s, 0);
        double* dpixel = &dx(n, row, col, first);
        double* dtap = &dw(k, r, s, 0);
        for (int64_t c = 0; c < group_inputs; ++c) {
          sum += pixel[c] * tap[c];
          dpixel[c] += dy * tap[c];
          dtap[c] += dy * pixel[c];
        }
      }
    }
    y(n, p, q, k) += sum;
    dbias(k) += dy;
    dsample_bias(n, k) += dy;
  };
  for (int64_t n = 0; n < y.shape[0]; ++n)
    for (int64_t k = 0; k < outputs; ++k)
      for (int64_t p = 0; p < y.shape[1]; ++p)
        for (int64_t q = 0; q < y.shape[2]; ++q) add_terms(n, p, q, k);
  return {{"y", y}, {"dx", dx}, {"dw", dw}, {"dbias", dbias}, {"dsample_bias", dsample_bias}};
}

}  // namespace ht::test

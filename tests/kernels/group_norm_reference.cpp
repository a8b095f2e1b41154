#include "tests/kernels/group_norm_reference.hpp"

#include <cmath>

namespace ht::test {

Results reference_group_norm(const GroupNormInputs& in) {
  const int64_t samples = in.x.shape[0], channels = in.x.shape[3];
  const int64_t pixels = in.x.shape[1] * in.x.shape[2];
  const int64_t width = channels / in.desc.groups;
  const auto count = static_cast<double>(pixels * width);
  const double eps = in.desc.eps != 0 ? in.desc.eps : 1e-5;
  const Array weight = in.weight ? in.weight : Array({channels}, 1);
  const Array bias = in.bias ? in.bias : Array({channels});
  Array y(in.x.shape), dweight({channels}), dbias({channels}), sums({samples, channels, 2});
  Array means({samples, in.desc.groups, 1}), rstds(means.shape);
  Array dx = in.dx_residual ? in.dx_residual : Array(in.x.shape);

  const auto normalise = [&](int64_t n, int64_t group) {
    const auto for_each_element = [&](const auto& visit) {
      for (int64_t pixel = n * pixels; pixel < (n + 1) * pixels; ++pixel)
        for (int64_t c = group * width; c < (group + 1) * width; ++c)
          visit(pixel * channels + c, c);
    };
    const std::vector<double>& x = in.x.values;
    double total = 0;
    for_each_element([&](int64_t i, int64_t) { total += x[i]; });
    const double mean = means(n, group, 0) = total / count;
    double spread = 0;
    for_each_element([&](int64_t i, int64_t) { spread += (x[i] - mean) * (x[i] - mean); });
    const double rstd = rstds(n, group, 0) = 1 / std::sqrt(spread / count + eps);

    double dmean = 0;
    double dscale = 0;
    for_each_element([&](int64_t i, int64_t c) {
      const double unit = (x[i] - mean) * rstd;
      const double z = unit * weight(c) + bias(c);
      const double gate = in.desc.activation == HT_ACTIVATION_SILU ? 1 / (1 + std::exp(-z)) : 1;
      const double dz = in.dy.values[i] * gate * (1 + z * (1 - gate));
      y.values[i] = z * gate;
      sums(n, c, 0) += dz;
      sums(n, c, 1) += dz * unit;
      dbias(c) += dz;
      dweight(c) += dz * unit;
      dx.values[i] += rstd * dz * weight(c);
      dmean += dz * weight(c) / count;
      dscale += dz * weight(c) * unit / count;
    });
    for_each_element([&](int64_t i, int64_t) {
      dx.values[i] -= rstd * (dmean + (x[i] - mean) * rstd * dscale);
    });
  };
  for (int64_t n = 0; n < samples; ++n)
    for (int64_t group = 0; group < in.desc.groups; ++group) normalise(n, group);
  return {{"y", y},         {"mean", means}, {"rstd", rstds}, {"dx", dx}, {"dweight", dweight},
          {"dbias", dbias}, {"sums", sums}};
}

}  // namespace ht::test

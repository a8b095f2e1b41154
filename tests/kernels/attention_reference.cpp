#include "tests/kernels/attention_reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ht::test {
namespace {

double dot(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

void add_scaled(double factor, const double* from, double* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

}  // namespace

Results reference_attention(const AttentionInputs& in) {
  const int64_t batch = in.q.shape[0], heads = in.q.shape[1], queries = in.q.shape[2];
  const int64_t keys = in.k.shape[2], dim = in.q.shape[3], value_dim = in.v.shape[3];
  const double scale = in.desc.scale != 0 ? in.desc.scale : 1 / std::sqrt(dim);
  const Array mask = in.mask.broadcast_to({batch, heads, queries, keys});
  Array out(in.dout.shape), dq(in.q.shape), dk(in.k.shape), dv(in.v.shape);
  Array lse({batch, heads, queries}, -HUGE_VAL);
  std::vector<double> scores(keys);

  const auto attend = [&](int64_t b, int64_t h, int64_t i) {
    double largest = -HUGE_VAL;
    for (int64_t j = 0; j < keys; ++j) {
      scores[j] = scale * dot(&in.q(b, h, i, 0), &in.k(b, h, j, 0), dim);
      if (mask && mask.dtype != HT_BOOL) scores[j] += mask(b, h, i, j);
      if (mask && mask.dtype == HT_BOOL && mask(b, h, i, j) == 0) scores[j] = -HUGE_VAL;
      if (in.desc.causal != 0 && j - i > in.desc.causal_offset) scores[j] = -HUGE_VAL;
      largest = std::max(largest, scores[j]);
    }
    if (largest == -HUGE_VAL) return;
    double total = 0;
    for (double& score : scores) total += score = std::exp(score - largest);
    lse(b, h, i) = largest + std::log(total);
    for (int64_t j = 0; j < keys; ++j)
      add_scaled(scores[j] / total, &in.v(b, h, j, 0), &out(b, h, i, 0), value_dim);

    const double* dout = &in.dout(b, h, i, 0);
    const double mean = dot(dout, &out(b, h, i, 0), value_dim);
    for (int64_t j = 0; j < keys; ++j) {
      const double weight = scores[j] / total;
      const double ddot = scale * weight * (dot(dout, &in.v(b, h, j, 0), value_dim) - mean);
      add_scaled(weight, dout, &dv(b, h, j, 0), value_dim);
      add_scaled(ddot, &in.k(b, h, j, 0), &dq(b, h, i, 0), dim);
      add_scaled(ddot, &in.q(b, h, i, 0), &dk(b, h, j, 0), dim);
    }
  };
  for (int64_t b = 0; b < batch; ++b)
    for (int64_t h = 0; h < heads; ++h)
      for (int64_t i = 0; i < queries; ++i) attend(b, h, i);
  return {{"out", out}, {"lse", lse}, {"dq", dq}, {"dk", dk}, {"dv", dv}};
}

}  // namespace ht::test

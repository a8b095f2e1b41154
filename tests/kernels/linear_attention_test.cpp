#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

constexpr Op kForward{ht_linear_attention_forward_workspace, ht_linear_attention_forward};
constexpr Op kBackward{ht_linear_attention_backward_workspace, ht_linear_attention_backward};
constexpr float kEps = 1e-3F;  // keeps a query that is nearly all negative well conditioned

struct Inputs {
  Array q, k, v, dout;
};

Inputs make_inputs(int64_t batch, int64_t queries, int64_t keys, int64_t dim, int64_t value_dim,
                   ht_dtype dtype, Random& random) {
  return {random.normal({batch, 2, queries, dim}, dtype),
          random.normal({batch, 2, keys, dim}, dtype),
          random.normal({batch, 2, keys, value_dim}, dtype),
          random.normal({batch, 2, queries, value_dim}, dtype)};
}

Results run(const Inputs& in, const Stream& stream, Layouts layouts = {}) {
  const auto like = [&](const Array& values) { return Tensor::like(values, layouts.next()); };
  const Tensor q(in.q, layouts.next()), k(in.k, layouts.next()), v(in.v, layouts.next());
  const Tensor out = like(in.dout), dq = like(in.q), dk = like(in.k), dv = like(in.v);
  const Tensor state(HT_FLOAT32, {in.q.shape[0], 2, in.q.shape[3], in.v.shape[3] + 1},
                     layouts.next());
  kForward.run({0, kEps, q, k, v, out, state}, stream);
  kBackward.run({0, kEps, q, k, v, state, Tensor(in.dout, layouts.next()), dq, dk, dv}, stream);
  return {{"out", out.read()}, {"dq", dq.read()}, {"dk", dk.read()}, {"dv", dv.read()}};
}

// By way of the weights, which the kernels never form.
Results reference(const Inputs& in) {
  Array out(in.dout.shape), dq(in.q.shape), dk(in.k.shape), dv(in.v.shape);
  const auto relu = [](double x) { return std::max(x, 0.0); };
  const Array q = in.q.mapped(relu), k = in.k.mapped(relu);
  const int64_t queries = q.shape[2], keys = k.shape[2], dim = q.shape[3],
                value_dim = in.v.shape[3];
  for (int64_t row = 0; row < q.shape[0] * 2 * queries; ++row) {
    const int64_t b = row / queries / 2, h = row / queries % 2, i = row % queries;
    std::vector<double> weights(keys);
    double total = kEps;
    for (int64_t j = 0; j < keys; total += weights[j++])
      for (int64_t d = 0; d < dim; ++d) weights[j] += q(b, h, i, d) * k(b, h, j, d);
    for (int64_t j = 0; j < keys; ++j)
      for (int64_t c = 0; c < value_dim; ++c)
        out(b, h, i, c) += weights[j] / total * in.v(b, h, j, c);
    for (int64_t j = 0; j < keys; ++j) {
      double dweight = 0;
      for (int64_t c = 0; c < value_dim; ++c) {
        dweight += in.dout(b, h, i, c) * (in.v(b, h, j, c) - out(b, h, i, c)) / total;
        dv(b, h, j, c) += weights[j] / total * in.dout(b, h, i, c);
      }
      for (int64_t d = 0; d < dim; ++d) {
        if (q(b, h, i, d) > 0) dq(b, h, i, d) += dweight * k(b, h, j, d);
        if (k(b, h, j, d) > 0) dk(b, h, j, d) += dweight * q(b, h, i, d);
      }
    }
  }
  return {{"out", out}, {"dq", dq}, {"dk", dk}, {"dv", dv}};
}

HT_BACKEND_SUITE(LinearAttention);

TEST_P(LinearAttention, TilesOfEachSizeMatchFp64) {
  Random random(1);
  for (const Inputs& in : {make_inputs(1, 270, 330, 32, 32, HT_BFLOAT16, random),
                           make_inputs(1, 70, 65, 64, 64, HT_FLOAT32, random),
                           make_inputs(1, 0, 9, 8, 8, HT_FLOAT32, random),
                           make_inputs(1, 9, 0, 8, 8, HT_FLOAT16, random),
                           make_inputs(0, 9, 9, 8, 8, HT_FLOAT32, random)})
    expect_close(run(in, stream), reference(in));
}

TEST_P(LinearAttention, MatchesFp64ForRandomShapesDtypesAndLayouts) {
  for_each_seed(60, [&](Random& random) {
    Inputs in = make_inputs(random.between(1, 2), random.between(9, 140), random.between(20, 140),
                            random.between(14, 40), random.between(1, 40), HT_FLOAT32, random);
    for (Array* each : {&in.q, &in.k, &in.v, &in.dout}) *each = each->rounded(random.float_dtype());
    expect_close(run(in, stream, mixed_layouts(random)), reference(in));
  });
}

TEST_P(LinearAttention, SumsPastTheRangeOfFp16AndAQueryThatSeesNothing) {
  Random random(2);
  Inputs in = make_inputs(1, 4, 300, 16, 8, HT_FLOAT16, random);
  in.k = in.k.mapped([](double x) { return 2048 * x; }).rounded(HT_FLOAT16);
  std::fill_n(in.q.values.begin(), 16, -1);
  const Results actual = run(in, stream), expected = reference(in);
  expect_close(actual,
               {{"out", expected.at("out")}, {"dq", expected.at("dq")}, {"dv", expected.at("dv")}});
}

TEST_P(LinearAttention, BitsIgnoreThreadsLayoutAndBatch) {
  Random random(3);
  const Inputs in = make_inputs(2, 70, 270, 12, 9, HT_FLOAT32, random);
  expect_bits_ignore_threads_and_layout(
      backend(), [&](const Stream& on, Layouts layouts) { return run(in, on, layouts); });
  expect_samples_equal_alone(run(in, stream), {"out", "dq", "dk", "dv"}, [&](int64_t n) {
    return run(
        {in.q.sliced(0, n, 1), in.k.sliced(0, n, 1), in.v.sliced(0, n, 1), in.dout.sliced(0, n, 1)},
        stream);
  });
}

TEST_P(LinearAttention, RefusesOperandsThatDoNotFit) {
  const Tensor q(HT_FLOAT32, {1, 2, 5, 65}), out(HT_FLOAT32, q.shape()),
      state(HT_FLOAT32, {1, 2, 65, 66});
  EXPECT_TRUE(
      refused(kForward.attempt({0, 0, q, q, q, out, state}, stream), {"q's head dim is 65", "64"}));
  EXPECT_TRUE(refused(kForward.attempt({0, 0, q, q, q.sliced(2, 0, 4), out, state}, stream),
                      {"v is [1,2,4,65]", "[1,2,5,65]"}));
  EXPECT_TRUE(refused(kForward.attempt({0, 0, q, q, q, out, state.sliced(3, 0, 65)}, stream),
                      {"state is [1,2,65,65]", "[1,2,65,66]"}));
}

}  // namespace
}  // namespace ht::test

#include <algorithm>
#include <cmath>

#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

using Inputs = std::vector<Tensor>;

struct Formula {
  const char* name;
  int inputs;
  ht_status (*launch)(const Inputs& in, const Tensor& y, ht_stream* stream);
  double (*reference)(const double* in);
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

constexpr Formula kFormulas[] = {
    {"fill", 0, [](const Inputs&, const Tensor& y, ht_stream* s) { return ht_fill(0.3F, y, s); },
     [](const double*) { return 0.3; }},
    {"copy", 1,
     [](const Inputs& in, const Tensor& y, ht_stream* s) { return ht_copy(in[0], y, s); },
     [](const double* in) { return in[0]; }},
    {"add", 2,
     [](const Inputs& in, const Tensor& y, ht_stream* s) { return ht_add(in[0], in[1], y, s); },
     [](const double* in) { return in[0] + in[1]; }},
    {"mix", 4,
     [](const Inputs& in, const Tensor& y, ht_stream* s) {
       return ht_mix(in[0], in[1], in[2], in[3], y, s);
     },
     [](const double* in) { return in[0] * in[1] + in[2] * in[3]; }},
    {"clamp", 1,
     [](const Inputs& in, const Tensor& y, ht_stream* s) {
       return ht_clamp(in[0], -0.5F, 1, y, s);
     },
     [](const double* in) { return std::clamp(in[0], -0.5, 1.0); }},
    {"silu_forward", 1,
     [](const Inputs& in, const Tensor& y, ht_stream* s) { return ht_silu_forward(in[0], y, s); },
     [](const double* in) { return in[0] * sigmoid(in[0]); }},
    {"silu_backward", 2,
     [](const Inputs& in, const Tensor& y, ht_stream* s) {
       return ht_silu_backward(in[0], in[1], y, s);
     },
     [](const double* in) { return in[1] * sigmoid(in[0]) * (1 + in[0] * sigmoid(-in[0])); }},
};

Array reference(const Formula& formula, std::vector<Array> inputs, const Shape& shape) {
  for (Array& input : inputs) input = input.broadcast_to(shape);
  Array y(shape);
  for (int64_t i = 0; i < y.size(); ++i) {
    double in[4];
    for (int which = 0; which < formula.inputs; ++which) in[which] = inputs[which].values[i];
    y.values[i] = formula.reference(in);
  }
  return y;
}

std::vector<Array> make_inputs(const Formula& formula, const Shape& shape, ht_dtype dtype) {
  Random random(formula.name);
  std::vector<Array> inputs(formula.inputs);
  for (Array& input : inputs) input = random.normal(shape, dtype, 2);
  return inputs;
}

Inputs upload(const std::vector<Array>& inputs, Layouts& layouts) {
  Inputs tensors;
  for (const Array& input : inputs) tensors.emplace_back(input, layouts.next());
  return tensors;
}

Array run(const Formula& formula, const std::vector<Array>& inputs, const Shape& shape,
          ht_dtype dtype, const Stream& stream, Layouts layouts = {}) {
  const Tensor y(dtype, shape, layouts.next());
  stream.finish(formula.launch(upload(inputs, layouts), y, stream));
  return y.read();
}

HT_BACKEND_SUITE(Elementwise);

TEST_P(Elementwise, MatchesFp64) {
  for (const Formula& formula : kFormulas)
    for (const Shape& shape : {Shape{}, {1}, {3, 0, 2}, {16385}, {17, 1025}, {2, 3, 2, 3, 2, 5}})
      for_each_float([&](ht_dtype dtype) {
        const auto inputs = make_inputs(formula, shape, dtype);
        EXPECT_TRUE(
            is_close(run(formula, inputs, shape, dtype, stream), reference(formula, inputs, shape)))
            << formula.name;
      });
}

TEST_P(Elementwise, MatchesFp64ForRandomBroadcastsDtypesAndLayouts) {
  for (const Formula& formula : kFormulas)
    for_each_seed(80, [&](Random& random) {
      Shape shape(random.between(1, HT_MAX_RANK));
      for (int64_t& size : shape) size = random.between(1, 4);
      shape[random.between(0, static_cast<int>(shape.size()) - 1)] = random.between(5, 40);
      std::vector<Array> inputs(formula.inputs);
      for (Array& input : inputs) {
        Shape own(
            shape.begin() + (random.coin() ? 0 : random.between(0, static_cast<int>(shape.size()))),
            shape.end());
        for (int64_t& size : own)
          if (random.between(0, 3) == 0) size = 1;
        input = random.normal(own, random.float_dtype());
      }
      const ht_dtype dtype = random.float_dtype();
      EXPECT_TRUE(is_close(run(formula, inputs, shape, dtype, stream, mixed_layouts(random)),
                           reference(formula, inputs, shape)))
          << formula.name;
    });
}

TEST_P(Elementwise, OutputMayBeAnyInput) {
  const Shape shape{5, 7, 37};
  for (const Formula& formula : kFormulas)
    for_each_seed(formula.inputs * 6, [&](Random& random) {
      const ht_dtype dtype = random.float_dtype();
      const auto inputs = make_inputs(formula, shape, dtype);
      for (int which = 0; which < formula.inputs; ++which) {
        Layouts layouts = mixed_layouts(random);
        const Inputs tensors = upload(inputs, layouts);
        stream.finish(formula.launch(tensors, tensors[which], stream));
        EXPECT_TRUE(
            has_same_bits(tensors[which].read(), run(formula, inputs, shape, dtype, stream)))
            << formula.name << " over input " << which;
      }
    });
}

TEST_P(Elementwise, BitsIgnoreThreadsAndLayout) {
  const Shape shape{3, 190, 61};
  for (const Formula& formula : kFormulas) {
    const auto inputs = make_inputs(formula, shape, HT_FLOAT32);
    expect_bits_ignore_threads_and_layout(backend(), [&](const Stream& on, Layouts layouts) {
      return Results{{formula.name, run(formula, inputs, shape, HT_FLOAT32, on, layouts)}};
    });
  }
}

TEST_P(Elementwise, SiluIsRightAtEveryMagnitude) {
  std::vector<double> values{-3e38, -1e4, -1e-20, 0, 1e-20, 1e4, 3e38};
  for (int step = -2000; step <= 2000; ++step) values.push_back(step / 16.0);
  const Array x = Array({std::ssize(values)}, values).rounded(HT_FLOAT32);
  const Tensor y = Tensor::like(x), dx = Tensor::like(x), one(Array({}, 1).rounded(HT_FLOAT32));
  stream.finish(ht_silu_forward(Tensor(x), y, stream));
  stream.finish(ht_silu_backward(Tensor(x), one, dx, stream));
  const Array actual = y.read();
  for (int64_t i = 0; i < x.size(); ++i) {
    const double expected = x(i) * sigmoid(x(i));
    ASSERT_NEAR(actual(i), expected, 1e-6 * std::abs(expected) + 1e-35) << "at " << x(i);
  }
  EXPECT_TRUE(is_within(
      dx.read(), x.mapped([](double v) { return sigmoid(v) * (1 + v * sigmoid(-v)); }), 2e-6));
}

TEST_P(Elementwise, ClampKeepsNanAndLimitsInfinities) {
  for_each_float([&](ht_dtype dtype) {
    const Tensor x(Array({4}, {NAN, -HUGE_VAL, INFINITY, 0.25}).rounded(dtype));
    const Tensor y(Array({4}).rounded(dtype));
    stream.finish(ht_clamp(x, -1, 2, y, stream));
    EXPECT_TRUE(std::isnan(y.read()(0)));
    EXPECT_TRUE(has_same_bits(y.read().sliced(0, 1, 3), Array({3}, {-1, 2, 0.25})));
  });
}

TEST_P(Elementwise, RefusesOperandsThatDoNotFit) {
  const Tensor a(HT_FLOAT32, {4, 4}), y(HT_FLOAT32, {4, 4});
  EXPECT_TRUE(
      refused(ht_add(a, Tensor(HT_FLOAT32, {3}), y, stream), {"ht_add", "b is [3]", "[4,4]"}));
  EXPECT_TRUE(refused(ht_silu_forward(a, y.sliced(0, 0, 1), stream), {"x is [4,4]", "[1,4]"}));
  EXPECT_TRUE(refused(ht_mix(a, a, Tensor(HT_INT64, {}), a, y, stream), {"beta is int64"}));
  EXPECT_TRUE(refused(ht_fill(1, Tensor(HT_BOOL, {2}), stream), {"y is bool"}));
  EXPECT_TRUE(refused(ht_clamp(a, 2, 1, y, stream), {"low is 2", "high is 1"}));
  EXPECT_TRUE(refused(ht_clamp(a, NAN, 1, y, stream), {"low is nan"}));
  EXPECT_TRUE(refused(ht_add(a, y.transposed(0, 1), y, stream), {"y overlaps b", "same view"}));
  EXPECT_TRUE(refused(ht_add(a, y.sliced(0, 2, 1), y, stream), {"y overlaps b"}));
  stream.sync();
  EXPECT_TRUE(y.is_untouched());
}

}  // namespace
}  // namespace ht::test

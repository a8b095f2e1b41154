#include <cmath>
#include <numbers>

#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

constexpr Op kForward{ht_glu_forward_workspace, ht_glu_forward};
constexpr Op kBackward{ht_glu_backward_workspace, ht_glu_backward};

double activated(ht_activation activation, double x) {
  return activation == HT_ACTIVATION_SILU ? x / (1 + std::exp(-x))
                                          : x * std::erfc(-x / std::numbers::sqrt2) / 2;
}

void expect_matches_fp64(ht_activation activation, const Array& x, const Array& gate,
                         const Array& dy, const Stream& stream, Layouts layouts) {
  const Tensor first(x, layouts.next()), second(gate, layouts.next());
  const Tensor y = Tensor::like(dy, layouts.next()), dx = Tensor::like(x, layouts.next()),
               dgate = Tensor::like(gate, layouts.next());
  kForward.run({0, activation, first, second, y}, stream);
  kBackward.run({0, activation, first, second, Tensor(dy, layouts.next()), dx, dgate}, stream);
  Results expected{{"y", Array(x.shape)}, {"dx", Array(x.shape)}, {"dgate", Array(x.shape)}};
  for (int64_t i = 0; i < x.size(); ++i) {
    const auto at = [&](double step) { return activated(activation, gate.values[i] + step); };
    expected["y"].values[i] = x.values[i] * at(0);
    expected["dx"].values[i] = dy.values[i] * at(0);
    expected["dgate"].values[i] = dy.values[i] * x.values[i] * (at(1e-4) - at(-1e-4)) / 2e-4;
  }
  expect_close({{"y", y.read()}, {"dx", dx.read()}, {"dgate", dgate.read()}}, expected);
}

HT_BACKEND_SUITE(Glu);

TEST_P(Glu, MatchesFp64ForOrdinaryAndHugeGates) {
  for (const ht_activation activation : {HT_ACTIVATION_SILU, HT_ACTIVATION_GELU})
    for (const double spread : {2, 1000})
      for_each_float([&](ht_dtype dtype) {
        Random random(1);
        const Shape shape{37, 72};
        expect_matches_fp64(activation, random.normal(shape, dtype),
                            random.normal(shape, dtype, spread), random.normal(shape, dtype),
                            stream, {});
      });
}

TEST_P(Glu, MatchesFp64ForRandomShapesDtypesAndLayouts) {
  for_each_seed(60, [&](Random& random) {
    const Shape shape{random.between(1, 3), random.between(3, 9), random.between(5, 70)};
    const auto draw = [&] { return random.normal(shape, random.float_dtype()); };
    const std::array inputs{draw(), draw(), draw()};
    expect_matches_fp64(random.between(HT_ACTIVATION_SILU, HT_ACTIVATION_GELU), inputs[0],
                        inputs[1], inputs[2], stream, mixed_layouts(random));
  });
}

TEST_P(Glu, RefusesOperandsThatDoNotFit) {
  const Tensor x(HT_FLOAT32, {2, 3}), y(HT_FLOAT32, {2, 3});
  EXPECT_TRUE(
      refused(kForward.attempt({0, HT_ACTIVATION_NONE, x, x, y}, stream), {"activation is 0"}));
  EXPECT_TRUE(refused(kForward.attempt({0, HT_ACTIVATION_GELU, x, x.sliced(0, 0, 1), y}, stream),
                      {"gate is [1,3]", "[2,3]"}));
  EXPECT_TRUE(refused(kBackward.attempt({0, HT_ACTIVATION_GELU, x, x, x, y, y}, stream),
                      {"dgate overlaps dx"}));
}

}  // namespace
}  // namespace ht::test

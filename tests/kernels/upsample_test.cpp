#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

struct UpsampleInputs {
  Array x, dy;
};

UpsampleInputs make_inputs(const Shape& x, Random& random) {
  const ht_dtype dtype = random.float_dtype();
  return {random.normal(x, dtype),
          random.normal({x[0], 2 * x[1], 2 * x[2], x[3]}, random.same_or_fp32(dtype))};
}

Results reference(const UpsampleInputs& in) {
  Array y(in.dy.shape), dx(in.x.shape);
  for (int64_t n = 0; n < y.shape[0]; ++n)
    for (int64_t h = 0; h < y.shape[1]; ++h)
      for (int64_t w = 0; w < y.shape[2]; ++w)
        for (int64_t c = 0; c < y.shape[3]; ++c) {
          y(n, h, w, c) = in.x(n, h / 2, w / 2, c);
          dx(n, h / 2, w / 2, c) += in.dy(n, h, w, c);
        }
  return {{"y", y}, {"dx", dx}};
}

Results run(const UpsampleInputs& in, const Stream& stream, Layouts layouts) {
  const Tensor y = Tensor::like(in.dy, layouts.next()), dx = Tensor::like(in.x, layouts.next());
  stream.finish(ht_upsample2x_forward(Tensor(in.x, layouts.next()), y, stream));
  stream.finish(ht_upsample2x_backward(Tensor(in.dy, layouts.next()), dx, stream));
  return {{"y", y.read()}, {"dx", dx.read()}};
}

HT_BACKEND_SUITE(Upsample);

TEST_P(Upsample, MatchesFp64ForRandomShapesDtypesAndLayouts) {
  for_each_seed(100, [&](Random& random) {
    const UpsampleInputs in = make_inputs(
        {random.between(0, 3), random.between(1, 5), random.between(1, 9), random.between(1, 35)},
        random);
    const Results actual = run(in, stream, mixed_layouts(random));
    const Results expected = reference(in);
    EXPECT_TRUE(has_same_bits(actual.at("y"), expected.at("y")));
    EXPECT_TRUE(is_close(actual.at("dx"), expected.at("dx")));
  });
}

TEST_P(Upsample, BitsIgnoreThreadsAndLayout) {
  Random random(1);
  const UpsampleInputs in = make_inputs({2, 21, 23, 35}, random);
  expect_close(run(in, stream, {}), reference(in));
  expect_bits_ignore_threads_and_layout(
      backend(), [&](const Stream& on, Layouts layouts) { return run(in, on, layouts); });
}

TEST_P(Upsample, RefusesShapesThatAreNotDoubled) {
  const Tensor small(HT_FLOAT32, {1, 2, 3, 4}), large(HT_FLOAT32, {1, 4, 5, 4});
  EXPECT_TRUE(
      refused(ht_upsample2x_forward(small, large, stream), {"y is [1,4,5,4]", "[1,4,6,4]"}));
  EXPECT_TRUE(
      refused(ht_upsample2x_backward(large, small, stream), {"dy is [1,4,5,4]", "[1,4,6,4]"}));
  EXPECT_TRUE(refused(ht_upsample2x_forward(Tensor(HT_FLOAT32, {2, 3}), large, stream),
                      {"x is [2,3]", "4 dimensions"}));
}

}  // namespace
}  // namespace ht::test

#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

Results reference_sums(const Array& x) {
  const int64_t channels = x.shape[3];
  Array per_sample({x.shape[0], channels}), total({channels});
  const int64_t sample_size = x.shape[1] * x.shape[2] * channels;
  for (int64_t i = 0; i < x.size(); ++i) {
    per_sample(i / sample_size, i % channels) += x.values[i];
    total(i % channels) += x.values[i];
  }
  return {{"per_sample", per_sample}, {"total", total}};
}

Results run_sums(const Array& x, ht_dtype dtype, const Stream& stream, Layouts layouts = {}) {
  const Tensor per_sample(dtype, {x.shape[0], x.shape[3]}, layouts.next());
  const Tensor total(dtype, {x.shape[3]}, layouts.next());
  kChannelSums.run({0, Tensor(x, layouts.next()), per_sample, total}, stream);
  return {{"per_sample", per_sample.read()}, {"total", total.read()}};
}

HT_BACKEND_SUITE(ChannelSums);

TEST_P(ChannelSums, MatchFp64) {
  for (const Shape& shape : {Shape{1, 1, 1, 1},
                             {2, 1, 2049, 5},
                             {70, 3, 2, 33},
                             {1, 600, 700, 2},
                             {0, 2, 2, 3},
                             {2, 0, 2, 3},
                             {2, 2, 0, 3},
                             {2, 2, 2, 0}})
    for_each_float([&](ht_dtype dtype) {
      const Array x = Random(1).normal(shape, dtype, 1, 0.5);
      expect_close(run_sums(x, HT_FLOAT32, stream), reference_sums(x));
    });
}

TEST_P(ChannelSums, MatchFp64ForRandomShapesDtypesAndLayouts) {
  for_each_seed(80, [&](Random& random) {
    const Shape shape{random.between(1, 4), random.between(1, 9), random.between(1, 40),
                      random.between(1, 40)};
    // A lone sum of terms with mean 0 can cancel, and then has no relative accuracy to test.
    const Array x = random.normal(shape, random.float_dtype(), 1, 0.5);
    const ht_dtype dtype = random.float_dtype();
    expect_close(run_sums(x, dtype, stream, mixed_layouts(random)), reference_sums(x));
  });
}

TEST_P(ChannelSums, BitsIgnoreThreadsLayoutAndBatch) {
  const Array x = Random(1).normal({3, 50, 45, 19}, HT_FLOAT32);
  expect_bits_ignore_threads_and_layout(backend(), [&](const Stream& on, Layouts layouts) {
    return run_sums(x, HT_FLOAT32, on, layouts);
  });
  expect_samples_equal_alone(run_sums(x, HT_FLOAT32, stream), {"per_sample"}, [&](int64_t n) {
    return run_sums(x.sliced(0, n, 1), HT_FLOAT32, stream);
  });
}

TEST_P(ChannelSums, RefuseOutputsThatDoNotFit) {
  const Tensor x(HT_FLOAT32, {2, 3, 4, 5});
  EXPECT_TRUE(refused(kChannelSums.attempt({.x = x, .total = Tensor(HT_FLOAT32, {3})}, stream),
                      {"ht_channel_sums", "total is [3]", "[5]"}));
  EXPECT_TRUE(
      refused(kChannelSums.attempt({.x = x, .per_sample = Tensor(HT_INT64, {2, 5})}, stream),
              {"per_sample is int64"}));
}

struct LossInputs {
  Array prediction, target;
};

LossInputs make_loss_inputs(const Shape& shape, Random& random) {
  return {random.normal(shape, random.float_dtype()), random.normal(shape, random.float_dtype())};
}

Results reference_loss(const LossInputs& in) {
  const int64_t elements = in.target.shape[1];
  Array losses({in.target.shape[0]}), dprediction(in.target.shape);
  for (int64_t i = 0; i < dprediction.size(); ++i) {
    const double miss = in.prediction.values[i] - in.target.values[i];
    losses(i / elements) += miss * miss / static_cast<double>(elements);
    dprediction.values[i] = 2 * miss / static_cast<double>(elements);
  }
  return {{"losses", losses}, {"dprediction", dprediction}};
}

Results run_loss(const LossInputs& in, ht_dtype dtype, const Stream& stream, Layouts layouts = {}) {
  const Tensor losses(dtype, {in.target.shape[0]}, layouts.next());
  const Tensor dprediction(dtype, in.target.shape, layouts.next());
  stream.finish(ht_mse_loss(Tensor(in.prediction, layouts.next()),
                            Tensor(in.target, layouts.next()), losses, dprediction, stream));
  return {{"losses", losses.read()}, {"dprediction", dprediction.read()}};
}

HT_BACKEND_SUITE(MseLoss);

TEST_P(MseLoss, MatchesFp64ForRandomShapesDtypesAndLayouts) {
  for_each_seed(80, [&](Random& random) {
    const LossInputs in = make_loss_inputs({random.between(0, 4), random.between(1, 100)}, random);
    const ht_dtype dtype = random.float_dtype();
    expect_close(run_loss(in, dtype, stream, mixed_layouts(random)), reference_loss(in));
  });
}

TEST_P(MseLoss, MatchesFp64OverLongRowsWithOrWithoutTheGradient) {
  Random random(1);
  const LossInputs in = make_loss_inputs({2, 300001}, random);
  const Results actual = run_loss(in, HT_FLOAT32, stream);
  expect_close(actual, reference_loss(in));
  const Tensor losses(HT_FLOAT32, {2});
  stream.finish(ht_mse_loss(Tensor(in.prediction), Tensor(in.target), losses, nullptr, stream));
  EXPECT_TRUE(has_same_bits(losses.read(), actual.at("losses")));
}

TEST_P(MseLoss, BitsIgnoreThreadsLayoutAndBatch) {
  Random random(2);
  const LossInputs in = make_loss_inputs({5, 4099}, random);
  expect_bits_ignore_threads_and_layout(backend(), [&](const Stream& on, Layouts layouts) {
    return run_loss(in, HT_FLOAT32, on, layouts);
  });
  expect_samples_equal_alone(
      run_loss(in, HT_FLOAT32, stream), {"losses", "dprediction"}, [&](int64_t n) {
        return run_loss({in.prediction.sliced(0, n, 1), in.target.sliced(0, n, 1)}, HT_FLOAT32,
                        stream);
      });
}

TEST_P(MseLoss, RefusesOperandsThatDoNotFit) {
  const Tensor x(HT_FLOAT32, {2, 6}), losses(HT_FLOAT32, {2});
  const Tensor empty = x.sliced(1, 0, 0);
  EXPECT_TRUE(refused(ht_mse_loss(x, x.sliced(1, 0, 5), losses, nullptr, stream),
                      {"ht_mse_loss", "target is [2,5]", "[2,6]"}));
  EXPECT_TRUE(refused(ht_mse_loss(empty, empty, losses, nullptr, stream), {"prediction is [2,0]"}));
  EXPECT_TRUE(refused(ht_mse_loss(x, x, losses, x, stream), {"dprediction overlaps prediction"}));
  stream.sync();
  EXPECT_TRUE(losses.is_untouched());
}

}  // namespace
}  // namespace ht::test

#include <cmath>

#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

struct EmbeddingInputs {
  Array table, indices, dy;
};

EmbeddingInputs make_inputs(int32_t rows, int64_t count, int64_t dim, Random& random) {
  const Array indices = Array({count}).mapped([&](double) { return random.between(0, rows - 1); });
  return {random.normal({rows, dim}, random.float_dtype()), indices.rounded(HT_INT64),
          random.normal({count, dim}, random.float_dtype())};
}

// Sums in fp32, since the header fixes their order and with it their bits.
Results reference(const EmbeddingInputs& in) {
  Array y(in.dy.shape), dtable(in.table.shape);
  for (int64_t n = 0; n < y.shape[0]; ++n) {
    const auto row = static_cast<int64_t>(in.indices(n));
    for (int64_t d = 0; d < y.shape[1]; ++d) {
      y(n, d) = in.table(row, d);
      dtable(row, d) = static_cast<float>(dtable(row, d) + in.dy(n, d));
    }
  }
  return {{"y", y.rounded(in.dy.dtype)}, {"dtable", dtable.rounded(in.table.dtype)}};
}

Results run(const EmbeddingInputs& in, const Stream& stream, Layouts layouts) {
  const Tensor indices(in.indices, layouts.next());
  const Tensor y = Tensor::like(in.dy, layouts.next()),
               dtable = Tensor::like(in.table, layouts.next());
  stream.finish(ht_embedding_forward(Tensor(in.table, layouts.next()), indices, y, stream));
  stream.finish(ht_embedding_backward(indices, Tensor(in.dy, layouts.next()), dtable, stream));
  return {{"y", y.read()}, {"dtable", dtable.read()}};
}

HT_BACKEND_SUITE(Embedding);

TEST_P(Embedding, IsExactForRandomShapesDtypesAndLayouts) {
  for_each_seed(80, [&](Random& random) {
    const int32_t rows = random.between(1, 12);
    const int64_t count = random.between(0, 20);
    const EmbeddingInputs in = make_inputs(rows, count, random.between(1, 300), random);
    expect_same_bits(run(in, stream, mixed_layouts(random)), reference(in));
  });
}

TEST_P(Embedding, BitsIgnoreThreadsAndLayout) {
  Random random(1);
  const EmbeddingInputs in = make_inputs(5, 70, 257, random);
  expect_bits_ignore_threads_and_layout(
      backend(), [&](const Stream& on, Layouts layouts) { return run(in, on, layouts); });
}

TEST_P(Embedding, IndexOutsideTheTableFailsTheStream) {
  for (const int index : {-1, 4})
    for (const bool backward : {false, true}) {
      const Stream failing = backend().stream(2);
      const Tensor table(HT_FLOAT32, {4, 3}), rows(HT_FLOAT32, {2, 3});
      const Tensor indices(Array({2}, {0, 1.0 * index}).rounded(HT_INT64));
      check(backward ? ht_embedding_backward(indices, rows, table, failing)
                     : ht_embedding_forward(table, indices, rows, failing));
      EXPECT_TRUE(
          refused(ht_stream_sync(failing), {"indices[1] is " + std::to_string(index), "0 to 3"}));
    }
}

TEST_P(Embedding, RefusesOperandsThatDoNotFit) {
  const Tensor table(HT_FLOAT32, {4, 3}), y(HT_FLOAT32, {2, 3});
  EXPECT_TRUE(refused(ht_embedding_forward(table, Tensor(HT_FLOAT32, {2}), y, stream),
                      {"ht_embedding_forward", "indices is fp32", "int64"}));
  EXPECT_TRUE(refused(ht_embedding_backward(Tensor(HT_INT64, {5}), y, table, stream),
                      {"dy is [2,3]", "[5,3]"}));
}

Array reference_timesteps(const ht_timestep_embedding_desc& desc, const Array& timesteps,
                          int64_t dim) {
  const int64_t half = dim / 2;
  const double decay = std::log(desc.max_period != 0 ? desc.max_period : 1e4) /
                       (static_cast<double>(half) - desc.frequency_shift);
  Array y({timesteps.size(), dim});
  for (int64_t n = 0; n < timesteps.size(); ++n)
    for (int64_t i = 0; i < half; ++i) {
      const double angle = timesteps(n) * std::exp(-decay * static_cast<double>(i));
      y(n, desc.cosines_first ? half + i : i) = std::sin(angle);
      y(n, desc.cosines_first ? i : half + i) = std::cos(angle);
    }
  return y;
}

HT_BACKEND_SUITE(TimestepEmbedding);

TEST_P(TimestepEmbedding, MatchesFp64) {
  const Array timesteps = Array({5}, {0, 1, 0.37, 499.5, 999}).rounded(HT_FLOAT32);
  for (const int64_t dim : {1, 4, 7, 320, 513})
    for_each_seed(12, [&](Random& random) {
      const auto desc =
          sized<ht_timestep_embedding_desc>({.cosines_first = random.coin(),
                                             .frequency_shift = random.coin() ? 1.F : 0,
                                             .max_period = random.coin() ? 500.F : 0});
      Layouts layouts = mixed_layouts(random);
      const Tensor y(random.float_dtype(), {5, dim}, layouts.next());
      stream.finish(ht_timestep_embedding(&desc, Tensor(timesteps, layouts.next()), y, stream));
      EXPECT_TRUE(is_close(y.read(), reference_timesteps(desc, timesteps, dim)));
    });
}

TEST_P(TimestepEmbedding, NoDescMeansSinesFirstAndAPeriodOf10000) {
  const Tensor y(HT_FLOAT32, {1, 5});
  stream.finish(
      ht_timestep_embedding(nullptr, Tensor(Array({1}, 3).rounded(HT_FLOAT32)), y, stream));
  EXPECT_TRUE(is_close(
      y.read(), Array({1, 5}, {std::sin(3), std::sin(0.03), std::cos(3), std::cos(0.03), 0})));
}

TEST_P(TimestepEmbedding, RefusesBadSettings) {
  const Tensor timesteps(HT_FLOAT32, {2}), y(HT_FLOAT32, {2, 6});
  const auto attempt = [&](ht_timestep_embedding_desc desc, const Tensor& given) {
    desc = sized(desc);
    return ht_timestep_embedding(&desc, given, y, stream);
  };
  EXPECT_TRUE(refused(attempt({.frequency_shift = 3}, timesteps), {"frequency_shift is 3", "= 3"}));
  EXPECT_TRUE(refused(attempt({.max_period = -5}, timesteps), {"max_period is -5"}));
  EXPECT_TRUE(refused(attempt({}, Tensor(HT_INT64, {2})), {"timesteps is int64", "fp32"}));
}

}  // namespace
}  // namespace ht::test

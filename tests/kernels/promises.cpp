#include "tests/kernels/promises.hpp"

namespace ht::test {

void expect_close(const Results& actual, const Results& expected, double roundings) {
  for (const auto& [name, wanted] : expected) {
    const Array& got = actual.at(name);
    EXPECT_TRUE(is_close(got, wanted, tolerance(got.dtype, roundings))) << name;
  }
}

void expect_same_bits(const Results& actual, const Results& expected) {
  for (const auto& [name, wanted] : expected)
    EXPECT_TRUE(has_same_bits(actual.at(name), wanted)) << name;
}

void expect_bits_ignore_threads_and_layout(
    const Backend& backend, const std::function<Results(const Stream&, Layouts)>& run) {
  const Stream single = backend.stream(1);
  const Results expected = run(single, Layout::dense);
  for (const int threads : backend.is_gpu() ? std::vector{1} : std::vector{2, 3, 5}) {
    SCOPED_TRACE(testing::Message() << threads << " threads");
    expect_same_bits(run(backend.stream(threads), Layout::dense), expected);
  }
  // The mixed ones stand for the rest in a brief run.
  for (int layout = 0; layout < (is_brief() ? 0 : kLayoutCount); ++layout) {
    SCOPED_TRACE(testing::Message() << "layout " << layout);
    expect_same_bits(run(single, static_cast<Layout>(layout)), expected);
  }
  for_each_seed(
      2, [&](Random& random) { expect_same_bits(run(single, mixed_layouts(random)), expected); });
}

void expect_samples_equal_alone(const Results& batch, const std::vector<std::string>& per_sample,
                                const std::function<Results(int64_t sample)>& run_alone) {
  const int64_t samples = batch.at(per_sample.front()).shape[0];
  ASSERT_GT(samples, 1);
  for (int64_t sample = 0; sample < samples; ++sample) {
    const Results alone = run_alone(sample);
    for (const std::string& name : per_sample)
      EXPECT_TRUE(has_same_bits(batch.at(name).sliced(0, sample, 1), alone.at(name)))
          << name << " of sample " << sample;
  }
}

void for_each_float(const std::function<void(ht_dtype)>& test) {
  for (const ht_dtype dtype : kFloatDtypes) {
    SCOPED_TRACE(dtype_name(dtype));
    test(dtype);
  }
}

void for_each_seed(int count, const std::function<void(Random&)>& test) {
  if (is_brief()) count = 1 + count / 10;
  for (int seed = 1; seed <= count; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    test(random);
  }
}

std::vector<Band> uneven_bands(int64_t total, int largest, Random& random) {
  std::vector<Band> bands;
  for (int64_t first = 0; first < total; first += bands.back().count)
    bands.push_back({first, std::min<int64_t>(random.between(1, largest), total - first)});
  return bands;
}

}  // namespace ht::test

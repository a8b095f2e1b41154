// N ranks train exactly as one does, and one trains as the formulas say.
#include "tests/comm/training.hpp"

#include "tests/support/compare.hpp"

namespace ht::test {
namespace {

using Comparison = testing::AssertionResult (*)(const Array&, const Array&);

void expect_alike(const Trained& actual, const Trained& expected, Comparison alike) {
  EXPECT_TRUE(alike(actual.norms, expected.norms));
  for (size_t index = 0; index < expected.values.size(); ++index) {
    SCOPED_TRACE(testing::Message() << "parameter " << index);
    EXPECT_TRUE(alike(actual.values[index], expected.values[index]));
    EXPECT_TRUE(alike(actual.first_moments[index], expected.first_moments[index]));
    EXPECT_TRUE(alike(actual.second_moments[index], expected.second_moments[index]));
  }
}

// Elements, dtype, unit, frozen.
const Parameters kMixedModel = {
    {9001, HT_FLOAT32, 0}, {33, HT_BFLOAT16, 0},  {4100, HT_FLOAT16, 0, 1},
    {1, HT_FLOAT32, 1},    {0, HT_FLOAT32, 1},    {700, HT_BFLOAT16, 2, 1},
    {8193, HT_FLOAT16, 3}, {4096, HT_FLOAT32, 3}, {77, HT_FLOAT32, 0},
    {0, HT_BFLOAT16, 4},
};

TEST(Training, AnyNumberOfRanksGivesTheSameBits) {
  // 12 microbatches divide among all of these; 7 among none; 2 leave some ranks with none at all.
  for (const int batch : {12, 7, 2}) {
    const Problem problem(kMixedModel, batch, 3);
    const Trained alone = train(problem, {1});
    for (const int ranks : {2, 3, 4}) {
      SCOPED_TRACE(testing::Message() << batch << " microbatches on " << ranks << " ranks");
      for (const ht_shard_strategy strategy : kStrategies)
        expect_alike(train(problem, {ranks}, 1, strategy), alone, has_same_bits);
    }
  }
}

TEST(Training, AnyLegalOrderOfTheStreamsGivesTheSameBits) {
  const Problem problem(kMixedModel, 3, 2);
  const Trained alone = train(problem, {1});
  for (int seed = 1; seed <= 48 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "shuffle seed " << seed);
    expect_alike(
        train(problem, {1 + seed % 4, static_cast<uint64_t>(seed)}, 1, kStrategies[seed % 3]),
        alone, has_same_bits);
  }
}

TEST(Training, S1_AFrozenHalfWeightSharesAUnitWithTrainableFactors) {
  const Problem problem(
      {{33 * 17, HT_BFLOAT16, 0, 1}, {4 * 17, HT_FLOAT32}, {33 * 4, HT_FLOAT32}, {33, HT_FLOAT32}},
      4, 5);
  const Trained sharded = train(problem, {2});
  EXPECT_TRUE(has_same_bits(sharded.values[0], problem.initial[0].read()));
  expect_alike(sharded, train(problem, {1}), has_same_bits);
  expect_alike(sharded, train_in_fp64(problem), is_close);
}

TEST(Training, S3_ClippingUsesTheNormOfTheWholeAccumulatedGradient) {
  const Problem problem({{9001, HT_FLOAT32, 0}, {50, HT_FLOAT32, 1}, {12'289, HT_FLOAT32, 1}}, 12,
                        3);
  const Trained reference = train_in_fp64(problem);
  EXPECT_TRUE(is_all(reference.norms, 5, 1));
  for (const auto& [ranks, microbatch] : {std::pair{1, 12}, {1, 3}, {2, 2}, {3, 1}}) {
    SCOPED_TRACE(testing::Message() << ranks << " ranks, microbatches of " << microbatch);
    expect_alike(train(problem, {ranks}, microbatch), reference, is_close);
  }
}

}  // namespace
}  // namespace ht::test

// What only Hopper's attention kernels have. The main suite also runs on them, as cuda_sm90.
#include "tests/kernels/attention_runner.hpp"
#include "tests/support/kernel_log.hpp"

namespace ht::test {
namespace {

class HopperAttention : public BackendTest {
 protected:
  void expect_matches_fp64(const AttentionInputs& in, Layouts layouts = {}) {
    KernelLog log(stream);
    expect_close(run(in, stream, layouts), reference_attention(in), kAttentionRoundings);
    EXPECT_EQ(log.take_kernels(), "sm90 sm90");
  }

  void expect_matches_fp64(const AttentionCase& c, bool masked = false) {
    for (const ht_dtype dtype : {HT_BFLOAT16, HT_FLOAT16}) {
      AttentionInputs in = make_inputs(c, dtype);
      Random random(dtype);
      if (masked) in.mask = random_mask({c.heads, 1, c.keys}, dtype, random);
      expect_matches_fp64(in);
    }
  }
};
HT_ON_HOPPER(HopperAttention);

// With two multiprocessors, each block takes several tiles, and every ring goes round.
TEST_P(HopperAttention, TilesOfDim64) { expect_matches_fp64({"64", 1, 3, 270, 260, 56, 64}); }
TEST_P(HopperAttention, TilesOfDim128) { expect_matches_fp64({"128", 1, 3, 200, 170, 72, 72}); }
TEST_P(HopperAttention, TilesOfFewKeys) { expect_matches_fp64({"text", 2, 5, 20, 77, 64, 40}); }

TEST_P(HopperAttention, TilesOfMaskedKeys) {
  for (const int64_t dim : {40, 112})
    expect_matches_fp64({"masked", 1, 2, 130, 170, dim, dim}, true);
}

TEST_P(HopperAttention, TilesOfWideHeads) {
  expect_matches_fp64({"160", 1, 3, 130, 140, 160, 160});
  expect_matches_fp64({"384", 1, 1, 20, 70, 384, 384});
  expect_matches_fp64({"512", 1, 1, 20, 70, 512, 504});
}

TEST_P(HopperAttention, MatchesFp64ForRandomShapesMasksAndLayouts) {
  for_each_seed(80, [&](Random& random) {
    const int widest = random.between(0, 3) == 0 ? 512 : 128;
    const AttentionCase c{"random",
                          random.between(1, 2),
                          random.between(1, 2),
                          random.between(8, 270),
                          random.between(8, 270),
                          random.between(2, widest),
                          random.between(2, widest)};
    const ht_dtype dtype = random.coin() ? HT_BFLOAT16 : HT_FLOAT16;
    AttentionInputs in = make_inputs(c, dtype);
    if (widest == 128 && random.coin())
      in.mask = random_mask({c.batch, 1, 1, c.keys},
                            random.coin() ? ht_dtype{HT_BOOL} : random.same_or_fp32(dtype), random);
    expect_matches_fp64(in, mixed_layouts(random));
  });
}

TEST_P(HopperAttention, BandsOfQueriesAndSamplesEqualTheWholeBitForBit) {
  for (const int64_t dim : {64, 128, 160}) {
    const AttentionInputs in = make_inputs({"queries", 2, 1, 200, 140, dim, dim}, HT_BFLOAT16);
    const Results whole = run(in, stream);
    AttentionInputs piece = in;
    for (Array* array : {&piece.q, &piece.k, &piece.v, &piece.dout})
      *array = array->sliced(0, 1, 1);
    for (Array* array : {&piece.q, &piece.dout}) *array = array->sliced(2, 101, 67);
    const Results part = run(piece, stream);
    for (const char* name : {"out", "lse", "dq"})
      EXPECT_TRUE(has_same_bits(part.at(name), whole.at(name).sliced(0, 1, 1).sliced(2, 101, 67)))
          << name << " at dim " << dim;
  }
}

// Padding keys score 0, whose weight against such an lse is infinite.
TEST_P(HopperAttention, VeryNegativeScoresLeaveTheGradientsFinite) {
  for (const int64_t dim : {64, 128, 256}) {
    AttentionInputs in = make_inputs({"negative", 1, 1, 3, 5, dim, dim}, HT_FLOAT16);
    for (int64_t i = 0; i < in.q.size(); i += dim) in.q.values[i] = 64;
    for (int64_t i = 0; i < in.k.size(); i += dim) in.k.values[i] = -64;
    const Results actual = run(in, stream), expected = reference_attention(in);
    for (const char* name : {"out", "dq", "dk", "dv"})
      EXPECT_TRUE(is_close(actual.at(name), expected.at(name), 0.05)) << name << " at dim " << dim;
  }
}

TEST_P(HopperAttention, LongSequencesOfAWideHeadPassInSpans) {
  expect_matches_fp64(make_inputs({"queries", 1, 2, 8200, 9, 136, 8}, HT_BFLOAT16));
  expect_matches_fp64(make_inputs({"keys", 1, 2, 9, 8200, 8, 136}, HT_BFLOAT16));
}

TEST_P(HopperAttention, AMasksStridesChangeNoBit) {
  AttentionInputs in = make_inputs({"strides", 1, 1, 16, 200, 64, 64}, HT_BFLOAT16);
  Random random(1);
  const Array row = random_mask({1, 200}, HT_BOOL, random);
  in.mask = row.broadcast_to({16, 200});
  in.mask.dtype = HT_BOOL;
  const Tensor repeated(HT_BOOL, {16, 200}, {0, 1}, 0);
  repeated.write(in.mask);
  const AttentionTensors expanded{Tensor(in.q), Tensor(in.k), Tensor(in.v), Tensor(in.dout),
                                  repeated};
  expect_same_bits(run_attention(&in.desc, expanded, stream), run(in, stream));
}

TEST_P(HopperAttention, WhatItCannotTakeGoesToSm80) {
  Random random(1);
  AttentionInputs masked = make_inputs({"by_query", 1, 1, 9, 70, 16, 16}, HT_FLOAT16);
  masked.mask = random_mask({9, 70}, HT_BOOL, random);
  KernelLog log(stream);
  for (const AttentionInputs& in :
       {masked, make_inputs({"causal", 1, 1, 9, 70, 16, 16, {.causal = 1}}, HT_FLOAT16),
        make_inputs({"wider", 1, 1, 9, 70, 520, 16}, HT_FLOAT16)}) {
    expect_close(run(in, stream), reference_attention(in), kAttentionRoundings);
    EXPECT_TRUE(log.entries.at(0).reason.starts_with("tuned for sm90, but it "));
    EXPECT_EQ(log.take_kernels(), "sm80 sm80");
  }
}

}  // namespace
}  // namespace ht::test

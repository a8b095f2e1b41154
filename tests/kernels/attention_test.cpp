#include <algorithm>
#include <cmath>

#include "tests/kernels/attention_runner.hpp"

namespace ht::test {
namespace {

constexpr AttentionCase kCases[] = {
    {"whole_blocks", 1, 2, 128, 128, 64, 64},
    {"one_past_the_blocks", 2, 1, 65, 129, 17, 33},
    {"one_query", 2, 3, 1, 70, 16, 16},
    {"text_keys", 1, 2, 200, 77, 40, 40},
    {"one_head_past_the_key_span", 1, 1, 130, 513, 24, 8},
    {"long_sums_over_keys", 1, 1, 3, 20000, 8, 8},
    {"long_sums_over_queries", 1, 1, 20000, 3, 8, 8},
    {"own_scale", 1, 2, 20, 30, 16, 16, {.scale = 0.6F}},
    {"negative_scale", 1, 2, 20, 30, 16, 16, {.scale = -0.3F}},
    {"causal", 1, 2, 150, 150, 16, 16, {.causal = 1}},
    {"causal_with_earlier_keys", 1, 1, 70, 330, 16, 16, {.causal = 1, .causal_offset = 260}},
    {"causal_with_blind_queries", 1, 1, 140, 300, 16, 16, {.causal = 1, .causal_offset = -70}},
    {"causal_sees_all", 1, 1, 9, 9, 8, 8, {.causal = 1, .causal_offset = INT64_MAX}},
    {"causal_sees_none", 1, 1, 9, 9, 8, 8, {.causal = 1, .causal_offset = INT64_MIN}},
    {"empty_batch", 0, 2, 5, 5, 8, 8},
    {"no_queries", 1, 2, 0, 5, 8, 8},
    {"no_keys", 1, 2, 5, 0, 8, 8},
};

class Attention : public BackendTest {
 protected:
  Results expect_matches_fp64(const AttentionInputs& in, Layouts layouts = {}) {
    Results actual = run(in, stream, layouts);
    expect_close(actual, reference_attention(in), kAttentionRoundings);
    return actual;
  }

  void expect_matches_in_half_precision(const AttentionCase& c) {
    for (const ht_dtype dtype : {HT_BFLOAT16, HT_FLOAT16})
      expect_matches_fp64(make_inputs(c, dtype));
  }

  // On a GPU: a chain of three blocks of keys, one block with split queries, whole tiles only,
  // and hidden tiles.
  void expect_every_tiling_matches(int64_t dim) {
    expect_matches_in_half_precision({"chain", 1, 1, 140, 290, dim, dim});
    expect_matches_in_half_precision({"splits", 1, 1, 530, 90, dim, dim});
    expect_matches_in_half_precision({"whole", 1, 1, 9, 192, dim, dim});
    expect_matches_in_half_precision(
        {"causal", 1, 1, 70, 290, dim, dim, {.causal = 1, .causal_offset = 240}});
  }
};
HT_ON_EACH_BACKEND_AND_HOPPER(Attention);

TEST_P(Attention, MatchesFp64) {
  for (const AttentionCase& c : kCases) {
    SCOPED_TRACE(c.name);
    for_each_float([&](ht_dtype dtype) { expect_matches_fp64(make_inputs(c, dtype)); });
  }
}

TEST_P(Attention, TilesOfDim40) { expect_every_tiling_matches(40); }
TEST_P(Attention, TilesOfDim64) { expect_every_tiling_matches(64); }
TEST_P(Attention, TilesOfDim72) { expect_every_tiling_matches(72); }
TEST_P(Attention, TilesOfDim112) { expect_every_tiling_matches(112); }

TEST_P(Attention, TilesOfFewKeys) {
  expect_matches_in_half_precision({"text", 1, 1, 330, 77, 64, 64});
  expect_matches_in_half_precision({"whole_tile", 1, 2, 90, 80, 56, 64});
}

TEST_P(Attention, TilesOfMaskedKeys) {
  for (const int64_t dim : {40, 112}) {
    Random random(dim);
    AttentionInputs in = make_inputs(
        {"masked", 1, 1, dim == 40 ? 300 : 140, dim == 40 ? 77 : 300, dim, dim}, HT_BFLOAT16);
    in.mask = random_mask({in.k.shape[2]}, HT_BFLOAT16, random);
    expect_matches_fp64(in);
  }
}

// A kernel that does without a running maximum must then redo a block, in either order of blocks.
TEST_P(Attention, LaterKeysOutweighEarlierOnes) {
  for (const int64_t dim : {64, 128, 256})
    for_each_float([&](ht_dtype dtype) {
      AttentionInputs in = make_inputs({"peak", 1, 1, 20, 330, dim, dim}, dtype);
      for (int64_t i = 0; i < dim; ++i) in.k(0, 0, 165, i) = 8 * in.q(0, 0, 3, i);
      const Results actual = run(in, stream), expected = reference_attention(in);
      expect_close(actual, {{"out", expected.at("out")}, {"lse", expected.at("lse")}},
                   kAttentionRoundings);
    });
}

TEST_P(Attention, PaddedKeysMayFillWholeBlocks) {
  for (const int64_t dim : {64, 112})
    for (const double hidden : {-HUGE_VAL, -10000.0, -3.4e38}) {
      AttentionInputs in = make_inputs({"padded", 3, 1, 20, 300, dim, dim}, HT_FLOAT16);
      in.mask = Array({3, 1, 1, 300}, hidden);
      for (int64_t key = 0; key < 30; ++key)
        in.mask(0, 0, 0, key) = in.mask(1, 0, 0, 299 - key) = 0;
      if (hidden != -HUGE_VAL) in.mask(2, 0, 0, 150) = in.mask(2, 0, 0, 151) = 0;
      in.mask = in.mask.rounded(HT_FLOAT32);
      expect_matches_fp64(in);
    }
}

TEST_P(Attention, TilesOfAWideHead) {
  for_each_float([&](ht_dtype dtype) {
    expect_matches_fp64(make_inputs({"vae", 1, 1, 70, 70, 136, 264}, dtype));
  });
}

TEST_P(Attention, MatchesFp64ForRandomShapesMasksAndLayouts) {
  for_each_seed(120, [&](Random& random) {
    const AttentionCase c{"random",
                          random.between(1, 2),
                          random.between(1, 3),
                          random.between(8, 100),
                          random.between(8, 140),
                          random.between(2, 36),
                          random.between(2, 36),
                          {.causal = random.coin(), .causal_offset = random.between(-4, 70)}};
    const ht_dtype dtype = random.float_dtype();
    AttentionInputs in = make_inputs(c, dtype);
    Shape mask{c.batch, c.heads, c.queries, c.keys};
    for (int64_t& size : mask)
      if (random.between(0, 2) == 0) size = 1;
    mask.erase(mask.begin(), mask.begin() + random.between(0, 3));
    if (random.between(0, 3) > 0)
      in.mask =
          random_mask(mask, random.coin() ? ht_dtype{HT_BOOL} : random.same_or_fp32(dtype), random);
    expect_matches_fp64(in, mixed_layouts(random));
  });
}

TEST_P(Attention, LongSumsOfLikeTermsKeepTheTolerance) {
  AttentionInputs in = make_inputs({"like", 1, 1, 1, 32760, 4, 4}, HT_FLOAT32);
  std::ranges::fill(in.q.values, 0);
  std::ranges::fill(in.v.values, 0.3F);
  const Tensor out = Tensor::like(in.dout);
  kAttentionForward.run({.q = Tensor(in.q), .k = Tensor(in.k), .v = Tensor(in.v), .out = out},
                        stream);
  EXPECT_TRUE(is_close(out.read(), Array(in.dout.shape, 0.3F)));
}

TEST_P(Attention, DescAndLseAreOptional) {
  const AttentionInputs in = make_inputs({"optional", 1, 2, 9, 11, 12, 5}, HT_FLOAT32);
  const Tensor out = Tensor::like(in.dout);
  kAttentionForward.run({.q = Tensor(in.q), .k = Tensor(in.k), .v = Tensor(in.v), .out = out},
                        stream);
  EXPECT_TRUE(has_same_bits(out.read(), run(in, stream).at("out")));
}

// Backward splits a head among threads only when heads are few, so both ways are compared here.
TEST_P(Attention, BitsIgnoreThreadsAndLayout) {
  for (const AttentionCase& c :
       {AttentionCase{"masked", 1, 1, 130, 300, 20, 12},
        {"causal", 1, 2, 140, 270, 7, 17, {.causal = 1, .causal_offset = 121}}})
    for_each_float([&](ht_dtype dtype) {
      SCOPED_TRACE(c.name);
      AttentionInputs in = make_inputs(c, dtype);
      Random random(c.name);
      if (c.desc.causal == 0) in.mask = random_mask({c.queries, c.keys}, dtype, random);
      expect_bits_ignore_threads_and_layout(
          backend(), [&](const Stream& on, Layouts layouts) { return run(in, on, layouts); });
    });
}

TEST_P(Attention, SampleInABatchEqualsThatSampleAlone) {
  for_each_float([&](ht_dtype dtype) {
    AttentionInputs in = make_inputs({"batch", 4, 1, 70, 270, 20, 20}, dtype);
    Random random(1);
    in.mask = random_mask({4, 1, 1, 270}, HT_BOOL, random);
    expect_samples_equal_alone(run(in, stream), {"out", "lse", "dq", "dk", "dv"}, [&](int64_t n) {
      AttentionInputs one = in;
      for (Array* array : {&one.q, &one.k, &one.v, &one.dout, &one.mask})
        *array = array->sliced(0, n, 1);
      return run(one, stream);
    });
  });
}

TEST_P(Attention, BandsOfQueriesEqualTheWholeBitForBit) {
  for (const int32_t causal : {0, 1}) {
    const AttentionInputs in =
        make_inputs({"queries", 1, 2, 200, 200, 24, 24, {.causal = causal}}, HT_FLOAT32);
    const Results whole = run(in, stream);
    Random random(1);
    for (const Band band : uneven_bands(200, 90, random)) {
      AttentionInputs piece = in;
      piece.desc.causal_offset = band.first;
      for (Array* array : {&piece.q, &piece.dout})
        *array = array->sliced(2, band.first, band.count);
      const Results part = run(piece, stream);
      for (const char* name : {"out", "lse", "dq"})
        EXPECT_TRUE(has_same_bits(part.at(name), whole.at(name).sliced(2, band.first, band.count)))
            << name << " from query " << band.first << ", causal " << causal;
    }
  }
}

// Folds one more piece of the keys into the running out and lse.
void merge_piece(const Results& piece, Array& out, Array& lse) {
  const int64_t dim = out.shape[3];
  for (int64_t row = 0; row < lse.size(); ++row) {
    const double held = std::exp(lse.values[row]);
    const double added = std::exp(piece.at("lse").values[row]);
    for (int64_t i = row * dim; i < (row + 1) * dim; ++i)
      out.values[i] = (held * out.values[i] + added * piece.at("out").values[i]) / (held + added);
    lse.values[row] = std::log(held + added);
  }
}

TEST_P(Attention, PiecesOfKeysMergeThroughLse) {
  for (const int32_t causal : {0, 1}) {
    const AttentionInputs in =
        make_inputs({"keys", 1, 2, 150, 150, 16, 12, {.causal = causal}}, HT_FLOAT32);
    Random random(2);
    std::vector<AttentionInputs> pieces;
    Array out(in.dout.shape), lse({1, 2, 150}, -HUGE_VAL);
    for (const Band band : uneven_bands(150, 70, random)) {
      AttentionInputs& piece = pieces.emplace_back(in);
      piece.desc.causal_offset = -band.first;
      for (Array* array : {&piece.k, &piece.v}) *array = array->sliced(2, band.first, band.count);
      merge_piece(run(piece, stream), out, lse);
    }

    // Given the merged out and lse, each piece's backward is its share of the whole gradient.
    Results merged{{"out", out},
                   {"lse", lse},
                   {"dq", Array(in.q.shape)},
                   {"dk", Array(in.k.shape)},
                   {"dv", Array(in.v.shape)}};
    for (const AttentionInputs& piece : pieces) {
      const Tensor dq = Tensor::like(piece.q), dk = Tensor::like(piece.k),
                   dv = Tensor::like(piece.v);
      kAttentionBackward.run({.desc = &piece.desc,
                              .q = Tensor(piece.q),
                              .k = Tensor(piece.k),
                              .v = Tensor(piece.v),
                              .out = Tensor(out.rounded(HT_FLOAT32)),
                              .lse = Tensor(lse.rounded(HT_FLOAT32)),
                              .dout = Tensor(in.dout),
                              .dq = dq,
                              .dk = dk,
                              .dv = dv},
                             stream);
      merged["dq"].add(dq.read());
      merged["dk"].add(dk.read(), 2, -piece.desc.causal_offset);
      merged["dv"].add(dv.read(), 2, -piece.desc.causal_offset);
    }
    expect_close(merged, reference_attention(in));
  }
}

TEST_P(Attention, A1SoftmaxOverNoKeysGivesZeros) {
  Array visible({2, 1, 8, 8});
  std::fill_n(visible.values.begin(), 4 * 8, 1);
  const Array additive = visible.mapped([](double seen) { return std::log(seen); });
  for_each_float([&](ht_dtype dtype) {
    for (const Array& mask : {visible.rounded(HT_BOOL), additive.rounded(dtype)}) {
      AttentionInputs in = make_inputs({"blind", 2, 2, 8, 8, 16, 16}, dtype);
      in.mask = mask;
      const Results actual = expect_matches_fp64(in);
      for (const char* name : {"out", "dq"})
        EXPECT_TRUE(is_all(actual.at(name).sliced(2, 4, 4), 0)) << name;
      for (const char* name : {"out", "dq", "dk", "dv"})
        EXPECT_TRUE(is_all(actual.at(name).sliced(0, 1, 1), 0)) << name;
    }
  });
}

TEST_P(Attention, A2HeadDimsThatFitNoBlock) {
  for (const int64_t dim : {1, 7, 20, 40, 72, 100, 160, 512})
    for_each_float([&](ht_dtype dtype) {
      expect_matches_fp64(make_inputs({"dims", 1, 2, 33, 33, dim, dim}, dtype));
    });
}

// A launch grid's second and third axes stop at 65535.
TEST_P(Attention, A3MoreSamplesOrHeadsThanAGridAxisHolds) {
  HT_SKIP_IF_BRIEF();
  if (backend().kernel != nullptr && is_simulated(backend().device))
    GTEST_SKIP() << "so many of Hopper's tiles are too long for the simulator";
  static const AttentionInputs in = make_inputs({"grid", 65536, 1, 4, 4, 16, 16}, HT_FLOAT16);
  static const Results expected = reference_attention(in);
  AttentionTensors tensors{Tensor(in.q), Tensor(in.k), Tensor(in.v), Tensor(in.dout)};
  const Results by_sample = run_attention(nullptr, tensors, stream);
  expect_close(by_sample, expected, kAttentionRoundings);
  for (const auto& [name, values] : expected)
    EXPECT_TRUE(is_close(by_sample.at(name).sliced(0, 65535, 1), values.sliced(0, 65535, 1),
                         tolerance(HT_FLOAT16, kAttentionRoundings)))
        << name;

  for (Tensor* tensor : {&tensors.q, &tensors.k, &tensors.v, &tensors.dout})
    *tensor = tensor->transposed(0, 1);
  Results by_head = run_attention(nullptr, tensors, stream);
  for (auto& [name, values] : by_head) std::swap(values.shape[0], values.shape[1]);
  expect_same_bits(by_head, by_sample);
}

TEST_P(Attention, A4MisalignedSlicesOfOnePackedBuffer) {
  AttentionInputs in = make_inputs({"packed", 2, 4, 43, 43, 64, 64}, HT_FLOAT16);
  in.mask = Random(1).normal({2, 1, 43, 43}, HT_FLOAT16);
  const Tensor packed = Tensor(HT_FLOAT16, {2, 43, 3 * 4, 64}, Layout::misaligned).transposed(1, 2);
  const AttentionTensors tensors{packed.sliced(1, 0, 4), packed.sliced(1, 4, 4),
                                 packed.sliced(1, 8, 4), Tensor(in.dout),
                                 Tensor(in.mask, Layout::misaligned)};
  tensors.q.write(in.q);
  tensors.k.write(in.k);
  tensors.v.write(in.v);
  expect_same_bits(run_attention(nullptr, tensors, stream), expect_matches_fp64(in));
}

// The case's full size is among the huge tests.
TEST_P(Attention, A6RepeatedRunsHaveTheSameBits) {
  const AttentionInputs in = make_inputs({"repeat", 1, 3, 320, 320, 64, 64}, HT_BFLOAT16);
  const Results first = run(in, stream);
  for (int repeat = 1; repeat < (is_brief() ? 3 : 30); ++repeat)
    expect_same_bits(run(in, stream), first);
}

// Unused lanes of a block score 0, which must not overflow against a maximum of -100.
TEST_P(Attention, A7LoneVeryNegativeScore) {
  AttentionInputs in = make_inputs({"negative", 1, 1, 1, 1, 16, 16}, HT_FLOAT16);
  std::ranges::fill(in.q.values, 5);
  std::ranges::fill(in.k.values, -5);
  const Results actual = run(in, stream);
  expect_same_bits(actual, {{"out", in.v}, {"dv", in.dout}});
  EXPECT_TRUE(is_all(actual.at("lse"), -100, 1e-4));
  EXPECT_TRUE(is_all(actual.at("dq"), 0, 1e-5));
  EXPECT_TRUE(is_all(actual.at("dk"), 0, 1e-5));
}

TEST_P(Attention, A7ScoresPastTheRangeOfFp16) {
  AttentionInputs in = make_inputs({"huge", 1, 1, 65, 65, 64, 64}, HT_FLOAT16);
  std::ranges::fill(in.q.values, 200);
  std::ranges::fill(in.k.values, 200);
  const Results actual = run(in, stream);
  const Results expected = reference_attention(in);
  // Tensor cores take the weights in fp16, and here all 65 round the same way.
  expect_close(actual, {{"out", expected.at("out")}, {"lse", expected.at("lse")}},
               backend().is_gpu() ? 2 : 1);
  EXPECT_TRUE(is_all(actual.at("dq"), 0, 1));
  // Near 320000, lse is a multiple of 1/32, so each weight may be off by 1/64.
  for (const char* name : {"dk", "dv"})
    EXPECT_TRUE(is_close(actual.at(name), expected.at(name), 1. / 64)) << name;
}

TEST_P(Attention, RefusesOperandsThatDoNotFit) {
  const Tensor q(HT_FLOAT16, {2, 3, 5, 8});
  const Tensor kv(HT_FLOAT16, {2, 3, 7, 8});
  const Tensor out(HT_FLOAT16, q.shape());
  const auto forward = [&](const Tensor& k, const Tensor& v, const Tensor& mask = {},
                           const Tensor& lse = {}, float scale = 0) {
    const auto desc = sized<ht_attention_desc>({.scale = scale});
    return kAttentionForward.attempt({0, &desc, q, k, v, mask, out, lse}, stream);
  };
  EXPECT_TRUE(refused(forward(kv.sliced(3, 0, 4), kv),
                      {"ht_attention_forward", "k is [2,3,7,4]", "[2,3,7,8]"}));
  EXPECT_TRUE(refused(forward(kv, kv.sliced(2, 0, 6)), {"v is [2,3,6,8]", "[2,3,7,8]"}));
  EXPECT_TRUE(refused(forward(kv, Tensor(HT_BFLOAT16, kv.shape())), {"v is bf16", "fp16"}));
  EXPECT_TRUE(refused(forward(kv, kv, Tensor(HT_BOOL, {2, 7})), {"mask is [2,7]", "[2,3,5,7]"}));
  EXPECT_TRUE(refused(forward(kv, kv, Tensor(HT_UINT8, {5, 7})), {"mask is uint8", "bool"}));
  EXPECT_TRUE(refused(forward(kv, kv, {}, Tensor(HT_FLOAT16, {2, 3, 5})), {"lse is fp16", "fp32"}));
  EXPECT_TRUE(refused(forward(kv, kv, {}, {}, INFINITY), {"scale is inf"}));
  EXPECT_TRUE(out.is_untouched());

  const Tensor lse(HT_FLOAT32, {2, 3, 5});
  const Tensor dq(HT_FLOAT16, q.shape()), dk(HT_FLOAT16, kv.shape());
  const auto backward = [&](const Tensor& given_lse, const Tensor& dv) {
    return kAttentionBackward.attempt(
        {0, nullptr, q, kv, kv, nullptr, out, given_lse, out, dq, dk, dv}, stream);
  };
  EXPECT_TRUE(refused(backward({}, kv), {"lse is null"}));
  EXPECT_TRUE(refused(backward(lse, q), {"dv is [2,3,5,8]", "[2,3,7,8]"}));
  EXPECT_TRUE(refused(backward(lse, dk), {"dk overlaps dv"}));
  EXPECT_TRUE(dq.is_untouched());
}

}  // namespace
}  // namespace ht::test

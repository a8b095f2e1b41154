// Halos against plain loops, and the sharded ops against one rank's run on the whole.
#include <numeric>

#include "tests/comm/collective_cases.hpp"
#include "tests/support/backend.hpp"
#include "tests/support/compare.hpp"
#include "tests/support/workspace.hpp"

namespace ht::test {
namespace {

template <class Args>
struct SpatialOp {
  ht_status (*query)(const Args*, const ht_group*, const int64_t*, const ht_stream*, size_t*);
  ht_status (*launch)(const Args*, ht_group*, const int64_t*, ht_workspace, ht_stream*);

  ht_status attempt(Args args, const Rank& rank, const Counts& counts) const {
    args = sized(args);
    size_t bytes = 0;
    if (query(&args, rank, counts.data(), rank.stream, &bytes) != HT_OK) bytes = 0;
    const Buffer workspace(static_cast<int64_t>(bytes), 1);
    return rank.outcome(launch(&args, rank, counts.data(), {workspace.data(), bytes}, rank.stream));
  }
  void run(const Args& args, const Rank& rank, const Counts& counts) const {
    check(attempt(args, rank, counts));
  }
};
#define HT_SPATIAL(NAME, Args) \
  SpatialOp<Args> { ht_##NAME##_workspace, ht_##NAME }
constexpr auto kHaloForward = HT_SPATIAL(halo_forward, ht_halo_args);
constexpr auto kHaloBackward = HT_SPATIAL(halo_backward, ht_halo_args);
constexpr auto kShardedConv = HT_SPATIAL(sharded_conv2d_forward, ht_conv2d_forward_args);
constexpr auto kShardedConvBackward = HT_SPATIAL(sharded_conv2d_backward, ht_conv2d_backward_args);
constexpr auto kShardedNorm = HT_SPATIAL(sharded_group_norm_forward, ht_group_norm_forward_args);
constexpr auto kShardedNormBackward =
    HT_SPATIAL(sharded_group_norm_backward, ht_group_norm_backward_args);
constexpr auto kShardedAttention = HT_SPATIAL(sharded_attention_forward, ht_attention_forward_args);
constexpr auto kShardedAttentionBackward =
    HT_SPATIAL(sharded_attention_backward, ht_attention_backward_args);

// A length, cut at random places. Parts are often empty or thinner than a halo.
struct Cut {
  Counts counts;
  int dim;

  Cut(int64_t length, int ranks, int along, Random& random) : counts(ranks), dim(along) {
    for (int64_t& count : counts) {
      count = &count == &counts.back() ? length
                                       : random.between(0, static_cast<int32_t>(length)) * 2 / 3;
      length -= count;
    }
    std::rotate(counts.begin(), counts.begin() + random.between(0, ranks - 1), counts.end());
  }

  int64_t first(int rank) const {
    return std::accumulate(counts.begin(), counts.begin() + rank, int64_t{0});
  }
  Array of(const Array& whole, int rank) const {
    return whole.sliced(dim, first(rank), counts[rank]);
  }
};

// Each rank rounds its term of a gradient before they are added.
testing::AssertionResult agrees(const Tensor& sharded, const Array& whole) {
  return is_close(sharded.read(), whole, tolerance(whole.dtype, 3));
}

class Spatial : public testing::TestWithParam<int> {
 protected:
  // Every rank draws the same case from the seed.
  static void for_seeds(int count, const std::function<void(Rank&, Random&)>& body) {
    run_ranks({GetParam()}, [&](Rank& rank) {
      for (int seed = 0; seed < (is_brief() ? count / 5 : count); ++seed) {
        SCOPED_TRACE(testing::Message() << "seed " << seed);
        Random random(100 * rank.size + seed);
        body(rank, random);
      }
    });
  }

  static Layout layout(const Rank& rank, Random& random) {
    constexpr Layout kSome[] = {Layout::dense, Layout::dense, Layout::gaps, Layout::misaligned};
    return kSome[(random.between(0, 3) + rank.index) % 4];
  }
};
INSTANTIATE_TEST_SUITE_P(Ranks, Spatial, testing::Range(1, 5), testing::PrintToStringParamName());

TEST_P(Spatial, HalosOfAnyWidthAlongAnyDimension) {
  for_seeds(60, [](Rank& rank, Random& random) {
    Shape shape(random.between(1, 5));
    for (int64_t& length : shape) length = random.between(1, 3);
    const int dim = random.between(0, static_cast<int32_t>(shape.size()) - 1);
    const int64_t length = shape[dim] = random.between(0, 12);
    const Cut cut(length, rank.size, dim, random);
    const ht_dtype dtype = random.float_dtype();
    const Array whole = random.normal(shape, dtype);
    ht_halo_args args{.dim = dim,
                      .before = random.between(0, 7),
                      .after = random.between(0, 7),
                      .zero_pads = random.between(0, 1)};

    // Worked out on a whole that is padded with zeros.
    shape[dim] += args.before + args.after;
    Array padded(shape), gradient(shape), own_padded, own_gradient;
    padded.add(whole, dim, args.before);
    for (int peer = 0; peer < rank.size; ++peer) {
      int64_t first = cut.first(peer), end = first + args.before + cut.counts[peer] + args.after;
      if (args.zero_pads == 0) {
        first = std::max(first, args.before);
        end = std::min(end, args.before + length);
      }
      const Array theirs = padded.sliced(dim, first, end - first).rounded(dtype);
      const Array their_gradient = random.normal(theirs.shape, dtype);
      gradient.add(their_gradient, dim, first);
      if (peer == rank.index) own_padded = theirs, own_gradient = their_gradient;
    }

    const Tensor part(cut.of(whole, rank.index), layout(rank, random));
    const Tensor wide = Tensor::like(own_padded, layout(rank, random));
    args.part = part;
    args.padded = wide;
    kHaloForward.run(args, rank, cut.counts);
    EXPECT_TRUE(is_within(wide.read(), own_padded, 0));
    wide.write(own_gradient);
    kHaloBackward.run(args, rank, cut.counts);
    EXPECT_TRUE(
        is_close(part.read(), cut.of(gradient.sliced(dim, args.before, length), rank.index)));
  });
}

TEST_P(Spatial, ConvolutionHasTheBitsOfOneRank) {
  for_seeds(30, [](Rank& rank, Random& random) {
    // A third are for Winograd, whose tiles need wider halos, and some are depthwise.
    const int kind = random.between(0, 5);
    const int64_t n = random.between(1, 2), height = random.between(5, 19),
                  width = random.between(5, 7);
    const int64_t channels = kind < 2 ? 16 : 6, outputs = kind < 3 ? channels : 5;
    const int64_t taps = kind < 2 ? 3 : random.between(1, 5);
    const int32_t stride = kind < 2 ? 1 : random.between(1, 3);
    const auto desc = sized(
        ht_conv2d_desc{.stride_h = stride,
                       .stride_w = 1,
                       .pad_top = random.between(0, 3),
                       .pad_bottom = random.between(0, 3),
                       .pad_left = 1,
                       .pad_right = 1,
                       .groups = kind == 2 ? 6 : 1,
                       .input_activation = random.between(HT_ACTIVATION_NONE, HT_ACTIVATION_SILU)});
    const int64_t rows = (height + desc.pad_top + desc.pad_bottom - taps) / stride + 1;
    const ht_dtype dtype = random.float_dtype();
    const Array x = random.normal({n, height, width, channels}, dtype),
                dx_residual = random.normal(x.shape, dtype);
    const Array dy = random.normal({n, rows, width, outputs}, dtype),
                residual = random.normal(dy.shape, dtype);
    const Tensor w(random.normal({outputs, taps, 3, channels / desc.groups}, dtype, 0.2));
    const Tensor bias(random.normal({outputs}, dtype)),
        sample_bias(random.normal({n, outputs}, dtype));

    const Cut in(height, rank.size, 1, random);
    Cut out = in;
    check(ht_sharded_conv2d_rows(&desc, taps, rank, in.counts.data(), out.counts.data()));
    ASSERT_EQ(out.first(rank.size), rows);

    struct Run {
      Tensor x, dx_residual, dy, residual, y, dx, dw, dbias, dsample_bias;
    };
    const auto make = [&](const Array& of_x, const Array& of_dx, const Array& of_dy,
                          const Array& of_y, Layout arranged) {
      return Run{Tensor(of_x, arranged),
                 Tensor(of_dx),
                 Tensor(of_dy),
                 Tensor(of_y),
                 Tensor::like(of_y),
                 Tensor::like(of_x, arranged),
                 Tensor(dtype, w.shape()),
                 Tensor(HT_FLOAT32, bias.shape()),
                 Tensor(HT_FLOAT32, sample_bias.shape())};
    };
    const auto forward = [&](const Run& r) {
      return ht_conv2d_forward_args{0, &desc, r.x, w, bias, sample_bias, r.residual, r.y};
    };
    const auto backward = [&](const Run& r) {
      return ht_conv2d_backward_args{0,    &desc,   r.x,           w, r.dy, r.dx_residual, r.dx,
                                     r.dw, r.dbias, r.dsample_bias};
    };
    const Run whole = make(x, dx_residual, dy, residual, Layout::dense);
    const Run own =
        make(in.of(x, rank.index), in.of(dx_residual, rank.index), out.of(dy, rank.index),
             out.of(residual, rank.index), layout(rank, random));
    kConvForward.run(forward(whole), rank.stream);
    kConvBackward.run(backward(whole), rank.stream);
    kShardedConv.run(forward(own), rank, in.counts);
    kShardedConvBackward.run(backward(own), rank, in.counts);
    EXPECT_TRUE(has_same_bits(own.y.read(), out.of(whole.y.read(), rank.index)));
    EXPECT_TRUE(agrees(own.dx, in.of(whole.dx.read(), rank.index)));
    EXPECT_TRUE(agrees(own.dw, whole.dw.read()));
    EXPECT_TRUE(agrees(own.dbias, whole.dbias.read()));
    EXPECT_TRUE(agrees(own.dsample_bias, whole.dsample_bias.read()));
  });
}

TEST_P(Spatial, GroupNormHasTheBitsOfOneRank) {
  for_seeds(20, [](Rank& rank, Random& random) {
    const auto desc = sized(
        ht_group_norm_desc{.groups = random.between(1, 4),
                           .activation = random.between(HT_ACTIVATION_NONE, HT_ACTIVATION_SILU)});
    const int64_t n = random.between(1, 3), channels = int64_t{desc.groups} * random.between(2, 9);
    const ht_dtype dtype = random.float_dtype();
    const Array x =
        random.normal({n, random.between(2, 14), random.between(2, 6), channels}, dtype, 1, 3);
    const Array dy = random.normal(x.shape, dtype);
    const Tensor weight(random.normal({channels}, dtype)), bias(random.normal({channels}, dtype));
    const Cut cut(x.shape[1], rank.size, 1, random);

    struct Run {
      Tensor x, dy, y, dx, stats, dweight, dbias;
    };
    const auto make = [&](const Array& of_x, const Array& of_dy, Layout arranged) {
      return Run{Tensor(of_x, arranged),
                 Tensor(of_dy),
                 Tensor::like(of_x),
                 Tensor::like(of_x, arranged),
                 Tensor(HT_FLOAT32, {n, desc.groups, 2}),
                 Tensor(dtype, {channels}),
                 Tensor(HT_FLOAT32, {channels})};
    };
    const auto forward = [&](const Run& r) {
      return ht_group_norm_forward_args{0, &desc, r.x, weight, bias, r.y, r.stats};
    };
    const auto backward = [&](const Run& r) {
      return ht_group_norm_backward_args{0,    &desc, r.x,  weight,    bias,   r.stats,
                                         r.dy, r.dy,  r.dx, r.dweight, r.dbias};
    };
    const Run whole = make(x, dy, Layout::dense);
    const Run own = make(cut.of(x, rank.index), cut.of(dy, rank.index), layout(rank, random));
    kGroupNormForward.run(forward(whole), rank.stream);
    kGroupNormBackward.run(backward(whole), rank.stream);
    kShardedNorm.run(forward(own), rank, cut.counts);
    kShardedNormBackward.run(backward(own), rank, cut.counts);
    EXPECT_TRUE(has_same_bits(own.y.read(), cut.of(whole.y.read(), rank.index)));
    EXPECT_TRUE(has_same_bits(own.stats.read(), whole.stats.read()));
    EXPECT_TRUE(agrees(own.dx, cut.of(whole.dx.read(), rank.index)));
    EXPECT_TRUE(agrees(own.dweight, whole.dweight.read()));
    EXPECT_TRUE(agrees(own.dbias, whole.dbias.read()));
  });
}

TEST_P(Spatial, AttentionMatchesOneRank) {
  for_seeds(20, [](Rank& rank, Random& random) {
    const auto desc = sized(ht_attention_desc{.causal = random.between(0, 1)});
    const int64_t batch = random.between(1, 2), heads = random.between(1, 2),
                  keys = random.between(8, 90);
    const int64_t queries = desc.causal != 0 ? keys : random.between(8, 40);
    const ht_dtype dtype = random.float_dtype();
    const Array q = random.normal({batch, heads, queries, 16}, dtype),
                k = random.normal({batch, heads, keys, 16}, dtype);
    const Array v = random.normal({batch, heads, keys, 24}, dtype),
                dout = random.normal({batch, heads, queries, 24}, dtype);
    const Tensor mask(random.coin() ? random.normal({batch, 1, 1, keys}, HT_FLOAT32) : Array());
    const Cut by_key(keys, rank.size, 2, random);
    const Cut by_query = desc.causal != 0 ? by_key : Cut(queries, rank.size, 2, random);

    struct Run {
      Tensor q, k, v, dout, out, lse, dq, dk, dv;
    };
    const auto make = [&](const Array& of_q, const Array& of_k, const Array& of_v,
                          const Array& of_dout, Layout arranged) {
      return Run{Tensor(of_q),
                 Tensor(of_k, arranged),
                 Tensor(of_v),
                 Tensor(of_dout),
                 Tensor::like(of_dout),
                 Tensor(HT_FLOAT32, {batch, heads, of_q.shape[2]}),
                 Tensor::like(of_q),
                 Tensor::like(of_k),
                 Tensor::like(of_v, arranged)};
    };
    const auto forward = [&](const Run& r) {
      return ht_attention_forward_args{0, &desc, r.q, r.k, r.v, mask, r.out, r.lse};
    };
    const auto backward = [&](const Run& r) {
      return ht_attention_backward_args{0,     &desc, r.q,    r.k,  r.v,  mask,
                                        r.out, r.lse, r.dout, r.dq, r.dk, r.dv};
    };
    const Run whole = make(q, k, v, dout, Layout::dense);
    const Run own =
        make(by_query.of(q, rank.index), by_key.of(k, rank.index), by_key.of(v, rank.index),
             by_query.of(dout, rank.index), layout(rank, random));
    kAttentionForward.run(forward(whole), rank.stream);
    kAttentionBackward.run(backward(whole), rank.stream);
    kShardedAttention.run(forward(own), rank, by_key.counts);
    kShardedAttentionBackward.run(backward(own), rank, by_key.counts);
    EXPECT_TRUE(agrees(own.out, by_query.of(whole.out.read(), rank.index)));
    EXPECT_TRUE(agrees(own.dq, by_query.of(whole.dq.read(), rank.index)));
    EXPECT_TRUE(agrees(own.dk, by_key.of(whole.dk.read(), rank.index)));
    EXPECT_TRUE(agrees(own.dv, by_key.of(whole.dv.read(), rank.index)));
  });
}

// More terms than one sum takes.
TEST(Halo, GradientsFromSevenRanksAreRoundedOnce) {
  run_ranks({7}, [](Rank& rank) {
    const Tensor part(HT_BFLOAT16, {1});
    const Tensor wide(Array({7}, rank.index == 0 ? 256 : 1).rounded(HT_BFLOAT16));
    kHaloBackward.run({.before = 9, .after = 9, .part = part, .padded = wide}, rank, Counts(7, 1));
    EXPECT_TRUE(is_all(part.read(), 262));
  });
}

TEST(Halo, RefusesWhatDoesNotFitAndQueuesNothing) {
  run_ranks({2}, [](Rank& rank) {
    const Tensor part(Array({1, 3, 2, 2}, 1).rounded(HT_FLOAT32)), wide(HT_FLOAT32, {1, 4, 2, 2});
    const Tensor w(HT_FLOAT32, {2, 3, 1, 2});
    const auto halo = [&](int dim, int64_t width, const Counts& counts) {
      return kHaloForward.attempt(
          {.dim = dim, .before = width, .after = width, .part = part, .padded = wide}, rank,
          counts);
    };
    if (rank.index == 0) {
      EXPECT_TRUE(refused(halo(4, 1, {3, 3}), {"dim is 4"}));
      EXPECT_TRUE(refused(halo(1, -1, {3, 3}), {"before is -1"}));
      EXPECT_TRUE(refused(halo(1, 1, {2, 3}), {"part is [1,3,2,2]", "a length of 2"}));
      EXPECT_TRUE(refused(halo(1, 1, {3, -3}), {"counts[1] is -3"}));
      EXPECT_TRUE(refused(halo(1, 2, {3, 3}), {"padded is [1,4,2,2]", "[1,5,2,2]"}));
      EXPECT_TRUE(refused(kShardedConv.attempt({.x = part, .weight = w, .y = wide}, rank, {3, 3}),
                          {"rank 0 computes 3 rows", "ht_sharded_conv2d_rows"}));
      const auto args = sized(ht_halo_args{.dim = 1, .after = 1, .part = part, .padded = wide});
      EXPECT_TRUE(refused(ht_halo_forward(&args, rank, Counts{3, 3}.data(), {}, rank.stream),
                          {"workspace has 0"}));
      EXPECT_TRUE(wide.is_untouched());
    }
    check(halo(1, 1, {3, 3}));
    EXPECT_TRUE(is_all(wide.read(), 1));
  });
}

TEST(Mismatch, M1_SettingsOfAShardedOp) {
  const auto expect_mismatch = [](const std::function<ht_status(const Rank&)>& call) {
    run_ranks({2}, [&](Rank& rank) {
      EXPECT_TRUE(failed_with(HT_RANK_MISMATCH, call(rank),
                              {"sharded_", "other counts, shapes or parameters"}));
    });
  };
  const Counts counts{2, 2};
  expect_mismatch([&](const Rank& rank) {
    const Tensor x(HT_FLOAT32, {1, 2, 2, 4}), w(HT_FLOAT32, {4, 1, 2, 4}),
        y(HT_FLOAT32, {1, 2, 2, 4});
    const auto desc = sized(ht_conv2d_desc{.pad_left = rank.index, .pad_right = 1 - rank.index});
    return kShardedConv.attempt({.desc = &desc, .x = x, .weight = w, .y = y}, rank, counts);
  });
  expect_mismatch([&](const Rank& rank) {
    const Tensor x(HT_FLOAT32, {1, 2, 2, 4}), stats(HT_FLOAT32, {1, 2, 2});
    const auto desc = sized(ht_group_norm_desc{.groups = 2, .activation = rank.index});
    return kShardedNorm.attempt({.desc = &desc, .x = x, .y = x, .stats = stats}, rank, counts);
  });
  expect_mismatch([&](const Rank& rank) {
    const Tensor x(HT_FLOAT32, {1, 2, 2, 4}), out(HT_FLOAT32, {1, 2, 2, 4});
    const auto desc = sized(ht_attention_desc{.causal = rank.index});
    return kShardedAttention.attempt({.desc = &desc, .q = x, .k = x, .v = x, .out = out}, rank,
                                     counts);
  });
}

TEST(Mismatch, M1_HaloCounts) {
  run_ranks({2}, [](Rank& rank) {
    const Tensor part(HT_FLOAT32, {3}), wide(HT_FLOAT32, {4});
    const Counts counts = rank.index == 0 ? Counts{3, 3} : Counts{4, 3};
    EXPECT_TRUE(failed_with(
        HT_RANK_MISMATCH,
        kHaloForward.attempt({.before = 1, .after = 1, .part = part, .padded = wide}, rank, counts),
        {"rank 0 called halo_exchange along dimension 0 of [6] fp32", "[7] fp32"}));
  });
}

}  // namespace
}  // namespace ht::test

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/group_norm_reference.hpp"
#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

struct NormCase {
  const char* name;
  Shape x;
  int32_t groups;
};

const NormCase kCases[] = {
    {"one_group", {2, 5, 6, 20}, 1},
    {"one_pixel", {3, 1, 1, 64}, 4},
    {"one_column", {2, 37, 1, 12}, 3},
    {"long_rows", {1, 2, 20001, 6}, 2},
    {"groups_across_channel_chunks", {1, 3, 5, 600}, 2},
    {"several_row_blocks", {3, 45, 40, 40}, 8},
    {"many_rows", {1, 140, 1, 8}, 2},
    {"more_channels_than_threads", {1, 1, 2, 5128}, 8},
    {"empty_batch", {0, 4, 4, 8}, 2},
};

GroupNormInputs make_inputs(const NormCase& c, ht_activation activation, ht_dtype dtype,
                            ht_dtype weight_dtype = 0) {
  if (weight_dtype == 0) weight_dtype = dtype;
  Random random(c.name);
  return {sized<ht_group_norm_desc>({.groups = c.groups, .activation = activation}),
          random.normal(c.x, dtype, 2, 0.5),
          random.normal(c.x, dtype),
          random.normal({c.x[3]}, weight_dtype),
          random.normal({c.x[3]}, weight_dtype),
          random.normal(c.x, dtype)};
}

// No activation, weight, bias or residual.
GroupNormInputs plain_inputs(const NormCase& c, ht_dtype dtype) {
  const GroupNormInputs in = make_inputs(c, HT_ACTIVATION_NONE, dtype);
  return {in.desc, in.x, in.dy};
}

GroupNormInputs random_inputs(Random& random) {
  const int32_t groups = random.between(1, 6);
  const Shape x{random.between(1, 5), random.between(3, 14), random.between(2, 19),
                int64_t{groups} * random.between(2, 20)};
  const ht_dtype dtype = random.float_dtype();
  const ht_activation activation = random.between(HT_ACTIVATION_NONE, HT_ACTIVATION_SILU);
  GroupNormInputs in =
      make_inputs({"random", x, groups}, activation, dtype, random.same_or_fp32(dtype));
  for (Array* optional : {&in.weight, &in.bias, &in.dx_residual})
    if (random.coin()) *optional = {};
  if (random.coin()) in.desc.eps = 0.25F;
  return in;
}

// The tensors of both passes, and the arguments that ask for everything.
struct Call {
  Call(const GroupNormInputs& in, Layouts layouts = {})
      : desc(in.desc),
        x(in.x, layouts.next()),
        weight(in.weight, layouts.next()),
        bias(in.bias, layouts.next()),
        dy(in.dy, layouts.next()),
        dx_residual(in.dx_residual, layouts.next()),
        y(Tensor::like(in.x, layouts.next())),
        dx(Tensor::like(in.x, layouts.next())),
        stats(HT_FLOAT32, {in.x.shape[0], desc.groups, 2}, layouts.next()),
        dweight(in.weight ? in.weight.dtype : in.x.dtype, {in.x.shape[3]}, layouts.next()),
        dbias(in.bias ? in.bias.dtype : in.x.dtype, {in.x.shape[3]}, layouts.next()),
        sums(HT_FLOAT32, {in.x.shape[0], in.x.shape[3], 2}, layouts.next()) {}

  ht_group_norm_forward_args forward() const { return {0, &desc, x, weight, bias, y, stats}; }
  ht_group_norm_backward_args backward() const {
    return {0, &desc, x, weight, bias, stats, dy, dx_residual, dx, dweight, dbias, sums};
  }

  Results run(const Stream& stream) const {
    kGroupNormForward.run(forward(), stream);
    kGroupNormBackward.run(backward(), stream);
    return {{"y", y.read()},
            {"mean", stats.read().sliced(2, 0, 1)},
            {"rstd", stats.read().sliced(2, 1, 1)},
            {"dx", dx.read()},
            {"dweight", dweight.read()},
            {"dbias", dbias.read()},
            {"sums", sums.read()}};
  }

  // Shares the statistics and sums with the whole.
  Call rows(Band band) const {
    Call part = *this;
    for (Tensor* image : {&part.x, &part.dy, &part.dx_residual, &part.y, &part.dx})
      if (*image != nullptr) *image = image->sliced(1, band.first, band.count);
    return part;
  }

  ht_group_norm_desc desc;
  Tensor x, weight, bias, dy, dx_residual, y, dx, stats, dweight, dbias, sums;
};

HT_BACKEND_SUITE(GroupNorm);

TEST_P(GroupNorm, MatchesFp64) {
  for (const NormCase& c : kCases)
    for (const ht_activation activation : {HT_ACTIVATION_NONE, HT_ACTIVATION_SILU})
      for_each_float([&](ht_dtype dtype) {
        SCOPED_TRACE(testing::Message() << c.name << ", activation " << activation);
        GroupNormInputs in = make_inputs(c, activation, dtype);
        if (activation == HT_ACTIVATION_NONE) in.dx_residual = {};
        expect_close(Call(in).run(stream), reference_group_norm(in));
      });
}

TEST_P(GroupNorm, MatchesFp64ForRandomShapesLayoutsAndOptions) {
  for_each_seed(150, [&](Random& random) {
    const GroupNormInputs in = random_inputs(random);
    expect_close(Call(in, mixed_layouts(random)).run(stream), reference_group_norm(in));
  });
}

TEST_P(GroupNorm, BitsIgnoreThreadsAndLayout) {
  for_each_float([&](ht_dtype dtype) {
    const GroupNormInputs in =
        make_inputs({"bits", {2, 45, 41, 38}, 2}, HT_ACTIVATION_SILU, dtype, HT_FLOAT32);
    expect_bits_ignore_threads_and_layout(
        backend(), [&](const Stream& on, Layouts layouts) { return Call(in, layouts).run(on); });
  });
}

TEST_P(GroupNorm, SampleInABatchEqualsThatSampleAlone) {
  const GroupNormInputs in =
      make_inputs({"batch", {4, 45, 41, 38}, 2}, HT_ACTIVATION_SILU, HT_FLOAT32);
  expect_samples_equal_alone(Call(in).run(stream), {"y", "mean", "rstd", "dx", "sums"},
                             [&](int64_t n) {
                               GroupNormInputs one = in;
                               for (Array* array : {&one.x, &one.dy, &one.dx_residual})
                                 *array = array->sliced(0, n, 1);
                               return Call(one).run(stream);
                             });
}

TEST_P(GroupNorm, WorksInPlace) {
  for_each_seed(40, [&](Random& random) {
    GroupNormInputs in = random_inputs(random);
    const bool all_three = random.between(0, 3) == 0;
    if (all_three) in.dx_residual = in.dy;
    const Results expected = Call(in).run(stream);

    Call over_x(in, mixed_layouts(random));
    over_x.y = over_x.x;
    kGroupNormForward.run(over_x.forward(), stream);
    EXPECT_TRUE(has_same_bits(over_x.y.read(), expected.at("y")));

    Call over_gradient(in, mixed_layouts(random));
    if (all_three) over_gradient.dx_residual = over_gradient.dy;
    over_gradient.dx =
        in.dx_residual && random.coin() ? over_gradient.dx_residual : over_gradient.dy;
    expect_same_bits(over_gradient.run(stream), expected);
  });
}

TEST_P(GroupNorm, ThreeStepsOverBandsGiveTheBitsOfForward) {
  for_each_seed(60, [&](Random& random) {
    const GroupNormInputs in = random_inputs(random);
    const Shape& shape = in.x.shape;
    const Call whole(in);
    kGroupNormForward.run(whole.forward(), stream);

    const Call call(in, mixed_layouts(random));
    std::vector<Band> bands = uneven_bands(shape[1], 5, random);
    bands.push_back({1, 0});
    const Tensor row_stats(HT_FLOAT32, {shape[0], shape[1], in.desc.groups, 2},
                           mixed_layouts(random).next());
    for (const Band band : bands)
      check(ht_group_norm_row_stats(&in.desc, call.rows(band).x,
                                    row_stats.sliced(1, band.first, band.count), stream));
    check(ht_group_norm_merge_stats(&in.desc, row_stats, shape[2] * shape[3] / in.desc.groups,
                                    call.stats, stream));
    for (const Band band : bands) kGroupNormApply.run(call.rows(band).forward(), stream);
    EXPECT_TRUE(has_same_bits(call.stats.read(), whole.stats.read()));
    EXPECT_TRUE(has_same_bits(call.y.read(), whole.y.read()));
  });
}

TEST_P(GroupNorm, RowStatsHoldTheMeanAndTheSumOfSquaredDistances) {
  const auto desc = sized<ht_group_norm_desc>({.groups = 2});
  const Tensor x(Array({1, 1, 2, 4}, {1, 2, 10, 10, 3, 6, 10, 14}).rounded(HT_BFLOAT16));
  const Tensor row_stats(HT_FLOAT32, {1, 1, 2, 2});
  stream.finish(ht_group_norm_row_stats(&desc, x, row_stats, stream));
  EXPECT_TRUE(is_close(row_stats.read(), Array({1, 1, 2, 2}, {3, 14, 11, 12})));
}

TEST_P(GroupNorm, BackwardOverBandsMatchesFp64) {
  for_each_seed(60, [&](Random& random) {
    const GroupNormInputs in = random_inputs(random);
    Call call(in, mixed_layouts(random));
    call.dweight = Tensor(HT_FLOAT32, call.dweight.shape());
    call.dbias = Tensor(HT_FLOAT32, call.dbias.shape());
    kGroupNormForward.run(call.forward(), stream);
    std::vector<Band> bands = uneven_bands(in.x.shape[1], 5, random);
    bands.push_back({1, 0});

    Array sums(call.sums.shape()), dweight(call.dweight.shape()), dbias(call.dbias.shape());
    for (const Band band : bands) {
      Call part = call.rows(band);
      part.dx = part.dx_residual = {};
      kGroupNormBackward.run(part.backward(), stream);
      sums.add(part.sums.read());
      dweight.add(part.dweight.read());
      dbias.add(part.dbias.read());
    }
    const Tensor whole_sums(sums.rounded(HT_FLOAT32), mixed_layouts(random).next());
    for (const Band band : bands) {
      Call part = call.rows(band);
      part.sums = part.dweight = part.dbias = {};
      ht_group_norm_backward_args args = part.backward();
      args.whole_sums = whole_sums;
      args.whole_height = in.x.shape[1];
      kGroupNormBackward.run(args, stream);
    }
    const Results expected = reference_group_norm(in);
    EXPECT_TRUE(is_close(call.dx.read(), expected.at("dx")));
    EXPECT_TRUE(is_close(dweight, expected.at("dweight")));
    EXPECT_TRUE(is_close(dbias, expected.at("dbias")));
  });
}

TEST_P(GroupNorm, N1VarianceSurvivesALargeMean) {
  GroupNormInputs in = plain_inputs({"large_mean", {2, 64, 64, 32}, 4}, HT_FLOAT32);
  in.x = Random(1).normal(in.x.shape, HT_FLOAT32, 0.01, 100);
  const Results expected = reference_group_norm(in);
  for (const Layout layout : {Layout::dense, Layout::channels_first}) {
    const Results actual = Call(in, layout).run(stream);
    const std::vector<double>& y = actual.at("y").values;
    EXPECT_TRUE(is_within(actual.at("y"), expected.at("y"), 5e-3));
    EXPECT_TRUE(is_within(actual.at("dx"), expected.at("dx"), 5e-3 * 100));  // rstd is near 100
    EXPECT_NEAR(std::sqrt(std::inner_product(y.begin(), y.end(), y.begin(), 0.0) / y.size()), 0.953,
                5e-3);
  }
}

TEST_P(GroupNorm, N2SquaresPastTheRangeOfFp16) {
  for (const NormCase& c :
       {NormCase{"across_channels", {4, 1, 1, 4096}, 32}, {"across_pixels", {4, 1, 4096, 1}, 1}}) {
    GroupNormInputs in = plain_inputs(c, HT_FLOAT16);
    for (int64_t i = 0; i < in.x.size(); ++i) in.x.values[i] = i % 2 == 0 ? 1000 : -1000;
    const Results actual = Call(in).run(stream);
    EXPECT_TRUE(has_same_bits(actual.at("y"), in.x.mapped([](double x) { return x / 1000; })));
    Results expected = reference_group_norm(in);
    expected.erase("mean");
    EXPECT_TRUE(is_all(actual.at("mean"), 0, 1e-4));
    expect_close(actual, expected);
  }
}

TEST_P(GroupNorm, N3GroupWidthsThatFitNoVector) {
  for (const auto& [channels, groups] : {std::pair{48, 16}, {320, 32}, {960, 32}, {7, 7}})
    for (const Layout layout : {Layout::dense, Layout::channels_first})
      for_each_float([&, channels = channels, groups = groups](ht_dtype dtype) {
        GroupNormInputs in =
            make_inputs({"widths", {2, 7, 9, channels}, groups}, HT_ACTIVATION_NONE, dtype);
        const Results before = Call(in, layout).run(stream);
        expect_close(before, reference_group_norm(in));

        const int64_t width = channels / groups;
        in.x.add(Random(1).normal({2, 7, 9, width}, dtype, 50), 3, width);
        const Results after = Call(in, layout).run(stream);
        for (const char* name : {"y", "dx"})
          for (const Band others : {Band{0, width}, {2 * width, channels - 2 * width}})
            EXPECT_TRUE(has_same_bits(after.at(name).sliced(3, others.first, others.count),
                                      before.at(name).sliced(3, others.first, others.count)));
      });
  const Call uneven(plain_inputs({"uneven", {2, 7, 9, 50}, 16}, HT_FLOAT32));
  EXPECT_TRUE(
      refused(kGroupNormForward.attempt(uneven.forward(), stream), {"groups = 16", "50 channels"}));
}

TEST_P(GroupNorm, N4ConstantGroupsDoNotDrift) {
  HT_SKIP_IF_BRIEF();
  const Shape shape{1, 513, 1025, 32};
  Array levels({32});
  for (int c = 0; c < 32; ++c) levels(c) = 0.1 * (c + 1);
  const auto desc = sized<ht_group_norm_desc>({.groups = 32});
  const Tensor x(HT_FLOAT32, shape), y(HT_FLOAT32, shape), stats(HT_FLOAT32, {1, 32, 2});
  const Tensor weight(Array({32}, 1).rounded(HT_FLOAT32)),
      bias(Array({32}, 0.5).rounded(HT_FLOAT32));
  stream.finish(ht_copy(Tensor(levels.rounded(HT_FLOAT32)), x, stream));
  kGroupNormForward.run({0, &desc, x, weight, bias, y, stats}, stream);
  EXPECT_TRUE(is_all(y.read(), 0.5, 1e-3));

  // With a constant dy, dx is truly 0, and what remains is rounding times an rstd of 316.
  const Tensor dweight(HT_FLOAT32, {32});
  kGroupNormBackward.run({0, &desc, x, weight, bias, stats, y, nullptr, y, dweight}, stream);
  EXPECT_TRUE(is_all(y.read(), 0, 1e-3));
  EXPECT_TRUE(is_all(dweight.read(), 0, 1e-3));
}

TEST_P(GroupNorm, RefusesOperandsThatDoNotFit) {
  const Call good(make_inputs({"refusals", {2, 3, 5, 8}, 4}, HT_ACTIVATION_NONE, HT_BFLOAT16));
  const auto forward = [&](const std::function<void(Call&)>& spoil) {
    Call call = good;
    spoil(call);
    return kGroupNormForward.attempt(call.forward(), stream);
  };
  EXPECT_TRUE(refused(forward([](Call& c) { c.desc.groups = 0; }), {"groups is 0"}));
  EXPECT_TRUE(refused(forward([](Call& c) { c.desc.eps = -1; }), {"eps is -1"}));
  EXPECT_TRUE(refused(forward([](Call& c) { c.desc.activation = 9; }), {"activation is 9"}));
  EXPECT_TRUE(refused(forward([](Call& c) { c.stats = {}; }), {"stats is null"}));
  EXPECT_TRUE(refused(forward([](Call& c) { c.stats = c.sums; }), {"stats is [2,8,2]", "[2,4,2]"}));
  EXPECT_TRUE(refused(forward([](Call& c) { c.weight = Tensor(HT_FLOAT16, {8}); }),
                      {"weight is fp16", "bf16"}));
  EXPECT_TRUE(
      refused(forward([](Call& c) { c.bias = c.bias.sliced(0, 0, 4); }), {"bias is [4]", "[8]"}));
  EXPECT_TRUE(refused(forward([](Call& c) { c = c.rows({0, 0}); }), {"x is [2,0,5,8]", "one row"}));

  ht_group_norm_backward_args args = good.backward();
  args.whole_height = 9;
  EXPECT_TRUE(
      refused(kGroupNormBackward.attempt(args, stream), {"whole_height is 9", "whole_sums"}));
  args = good.backward();
  args.dx = good.x;
  EXPECT_TRUE(refused(kGroupNormBackward.attempt(args, stream), {"dx overlaps x"}));

  const Tensor row_stats(HT_FLOAT32, {2, 4, 4, 2});
  EXPECT_TRUE(refused(ht_group_norm_row_stats(&good.desc, good.x, row_stats, stream),
                      {"row_stats is [2,4,4,2]", "[2,3,4,2]"}));
  EXPECT_TRUE(refused(ht_group_norm_merge_stats(&good.desc, row_stats, 0, good.stats, stream),
                      {"row_elements is 0"}));
  stream.sync();
  for (const Tensor& output : {good.y, good.stats, good.dx, good.sums, row_stats})
    EXPECT_TRUE(output.is_untouched());
}

}  // namespace
}  // namespace ht::test

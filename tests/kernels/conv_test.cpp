#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/conv_runner.hpp"

namespace ht::test {
namespace {

// name, {N, H, W, C}, {K, R, S}, {top, bottom, left, right}, strides, groups, algorithm
constexpr ConvCase kCases[] = {
    {"single_pixel", {1, 1, 1, 32}, {8, 3, 3}, {1, 1, 1, 1}},
    {"rgb_input", {2, 16, 16, 3}, {64, 3, 3}, {1, 1, 1, 1}},
    {"rgb_input_in_long_rows", {1, 3, 230, 3}, {68, 3, 3}, {1, 1, 1, 1}},
    {"biases_past_the_chunk", {2, 2, 3, 2}, {530, 1, 1}},
    {"rgb_output", {2, 9, 9, 128}, {3, 3, 3}, {1, 1, 1, 1}},
    {"few_outputs_past_the_blocks", {1, 18, 35, 17}, {4, 2, 3}, {1, 0, 3, 2}},
    {"pointwise_past_the_channel_blocks", {1, 5, 5, 257}, {259, 1, 1}},
    {"direct_past_the_pixel_block", {1, 9, 65, 5}, {7, 3, 3}, {1, 1, 1, 1}},
    {"direct_past_the_chunk", {1, 6, 7, 65}, {97, 3, 3}, {1, 1, 1, 1}, {}, 1, HT_CONV_DIRECT},
    {"direct_in_slabs", {3, 45, 50, 4}, {5, 3, 3}, {1, 1, 1, 1}},
    {"downsample", {2, 16, 17, 32}, {33, 3, 3}, {0, 1, 0, 1}, {2, 2}},
    {"patches", {1, 32, 48, 3}, {20, 16, 16}, {}, {16, 16}},
    {"stride_past_the_kernel", {2, 13, 14, 6}, {5, 2, 1}, {}, {5, 4}},
    {"wide_kernel", {1, 9, 9, 17}, {9, 7, 7}, {3, 3, 3, 3}},
    {"padding_past_the_kernel", {1, 3, 3, 4}, {4, 2, 2}, {5, 6, 70, 4}},
    {"groups", {2, 7, 7, 51}, {57, 3, 3}, {1, 1, 1, 1}, {}, 3},
    {"depthwise_past_the_blocks", {1, 61, 33, 17}, {17, 3, 3}, {1, 1, 1, 1}, {}, 17},
    {"depthwise_past_the_chunk", {1, 3, 9, 257}, {257, 3, 3}, {1, 1, 1, 1}, {}, 257},
    {"depthwise_stride_past_the_kernel", {1, 13, 90, 6}, {6, 2, 3}, {3, 0, 9, 0}, {5, 40}, 6},
    {"depthwise_past_the_ring", {1, 3, 140, 3}, {3, 2, 65}, {}, {1, 70}, 3},
    {"depthwise_5x5_strided", {2, 11, 12, 24}, {24, 5, 5}, {2, 1, 0, 2}, {2, 2}, 24},
    {"depthwise_in_slabs", {3, 45, 50, 5}, {5, 3, 3}, {1, 1, 1, 1}, {}, 5},
    {"depthwise_multiplier", {2, 6, 6, 7}, {21, 3, 3}, {1, 1, 1, 1}, {}, 7},
    {"winograd_one_tile", {1, 4, 4, 16}, {16, 3, 3}, {1, 1, 1, 1}},
    {"winograd_one_column", {2, 9, 1, 17}, {19, 3, 3}, {1, 1, 1, 1}},
    {"winograd_unpadded", {2, 11, 12, 20}, {18, 3, 3}},
    {"winograd_past_the_channel_blocks", {1, 5, 6, 129}, {131, 3, 3}, {1, 1, 1, 1}},
    {"winograd_in_slabs", {3, 33, 37, 16}, {17, 3, 3}, {1, 1, 1, 1}},
    {"empty_batch_direct", {0, 5, 5, 3}, {4, 3, 3}, {1, 1, 1, 1}},
    {"empty_batch_depthwise", {0, 5, 5, 4}, {4, 3, 3}, {1, 1, 1, 1}, {}, 4},
    {"empty_batch_winograd", {0, 8, 8, 16}, {16, 3, 3}, {1, 1, 1, 1}},
    {"nothing_but_padding", {2, 0, 3, 4}, {5, 3, 3}, {2, 2, 1, 1}},
};

// Each engine, with several tasks in every pass.
constexpr ConvCase kEngineCases[] = {
    {"direct", {2, 41, 45, 3}, {5, 3, 3}, {1, 1, 1, 1}},
    {"direct_strided_groups", {3, 7, 8, 140}, {38, 3, 3}, {0, 1, 0, 1}, {2, 2}, 2},
    {"few_outputs", {2, 17, 9, 70}, {3, 3, 3}, {1, 1, 1, 1}},
    {"depthwise", {2, 41, 45, 3}, {3, 3, 3}, {1, 1, 1, 1}, {}, 3},
    {"depthwise_strided", {3, 7, 8, 101}, {101, 3, 3}, {0, 1, 0, 1}, {2, 2}, 101},
    {"winograd", {3, 13, 14, 19}, {35, 3, 3}, {1, 1, 1, 1}},
    {"winograd_in_slabs", {2, 200, 5, 16}, {16, 3, 3}, {1, 1, 1, 1}},
};

ConvInputs unfused(const ConvInputs& in) {
  return {.desc = in.desc, .x = in.x, .w = in.w, .dy = in.dy};
}

class Conv : public BackendTest {
 protected:
  void expect_matches_fp64(const ConvCase& c, ht_dtype dtype) {
    SCOPED_TRACE(c.name);
    const ConvInputs in = make_conv_inputs(c, dtype);
    expect_close(run_conv(in, stream), reference_conv(in));
  }
};
HT_ON_EACH_BACKEND_AND_HOPPER(Conv);

TEST_P(Conv, MatchesFp64) {
  for (const ConvCase& c : kCases)
    for_each_float([&](ht_dtype dtype) { expect_matches_fp64(c, dtype); });
}

// On a GPU, the batch decides between two widths of tile.
TEST_P(Conv, TilesOfEitherWidthGiveTheSameBits) {
  for (const ConvCase& c : {ConvCase{"patches", {2, 17, 9, 40}, {72, 3, 3}, {1, 1, 1, 1}},
                            {"gathered", {2, 19, 19, 24}, {72, 3, 3}, {0, 1, 0, 1}, {2, 2}}})
    for_each_float([&](ht_dtype dtype) {
      SCOPED_TRACE(c.name);
      ConvInputs in = make_conv_inputs(c, dtype);
      const Results batch = run_conv(in, stream);
      expect_close(batch, reference_conv(in));
      for (Array* array : {&in.x, &in.sample_bias, &in.residual, &in.dy, &in.dx_residual})
        *array = array->sliced(0, 1, 1);
      EXPECT_TRUE(has_same_bits(run_conv(in, stream).at("y"), batch.at("y").sliced(0, 1, 1)));
    });
}

TEST_P(Conv, TilesOfDepthwise) {
  for (const ConvCase& c :
       {ConvCase{"3x3", {1, 67, 3, 136}, {136, 3, 3}, {1, 1, 1, 1}, {}, 136},
        {"5x5_whole_vectors", {1, 3, 17, 520}, {520, 5, 5}, {2, 2, 2, 2}, {}, 520},
        {"5x5", {2, 11, 19, 12}, {12, 5, 5}, {2, 1, 0, 3}, {}, 12},
        {"strided", {1, 7, 9, 12}, {12, 4, 3}, {1, 1, 1, 1}, {2, 1}, 12}})
    for_each_float([&](ht_dtype dtype) { expect_matches_fp64(c, dtype); });
}

// The batch's results are large enough to be written past the cache, and one sample's are not.
TEST_P(Conv, LargeDepthwiseBatchEqualsASampleAlone) {
  HT_SKIP_IF_BRIEF();
  if (backend().is_gpu()) GTEST_SKIP() << "only the CPU writes past the cache";
  ConvInputs in = make_conv_inputs({"large", {6, 64, 65, 256}, {256, 3, 3}, {1, 1, 1, 1}, {}, 256});
  const Results batch = run_conv(in, stream);
  for (Array* array : {&in.x, &in.sample_bias, &in.residual, &in.dy, &in.dx_residual})
    *array = array->sliced(0, 5, 1);
  const Results alone = run_conv(in, stream);
  for (const char* name : {"y", "dx"})
    EXPECT_TRUE(has_same_bits(alone.at(name), batch.at(name).sliced(0, 5, 1))) << name;
}

TEST_P(Conv, LongSumsOfLikeTermsKeepTheTolerance) {
  ConvInputs in = unfused(make_conv_inputs({"like", {1, 3, 3, 2560}, {2, 3, 3}}));
  std::ranges::fill(in.x.values, 0.1F);
  std::ranges::fill(in.w.values, 0.3F);
  expect_close(run_conv(in, stream), reference_conv(in));
}

// Tensor cores truncate, so a long sum of like terms drifts toward zero unless it is cut up.
TEST_P(Conv, WeightGradientOfManyPixelsDoesNotDrift) {
  HT_SKIP_IF_BRIEF();
  ConvInputs in = unfused(make_conv_inputs({"drift", {1, 1200, 1000, 8}, {8, 1, 1}}, HT_BFLOAT16));
  for (Array* array : {&in.x, &in.dy})
    *array = array->mapped([](double x) { return std::abs(x); }).rounded(HT_BFLOAT16);
  const Tensor dw(HT_FLOAT32, in.w.shape);
  kConvBackward.run({.x = Tensor(in.x), .weight = Tensor(in.w), .dy = Tensor(in.dy), .dweight = dw},
                    stream);
  // Hopper's sums are eight times as long, since cutting one stalls its tensor cores.
  const double limit = backend().kernel != nullptr ? 1e-4 : tolerance(HT_FLOAT32);
  EXPECT_TRUE(is_close(dw.read(), reference_conv(in).at("dw"), limit));
}

HT_GPU_SUITE(Tf32Conv);

TEST_P(Tf32Conv, RoundsInputsOnlyWhenAsked) {
  const Stream fast({.device = backend().device, .tf32 = 1});
  for (const ConvCase& c : {ConvCase{"narrow", {1, 7, 9, 20}, {12, 3, 3}, {1, 1, 1, 1}},
                            {"wide", {3, 9, 11, 40}, {72, 1, 1}}}) {
    const ConvInputs in = unfused(make_conv_inputs(c));
    const Results expected = reference_conv(in), actual = run_conv(in, fast);
    expect_close(run_conv(in, stream), expected);
    for (const char* name : {"y", "dx", "dw"}) {
      EXPECT_TRUE(is_close(actual.at(name), expected.at(name), 0x1p-10)) << name;
      EXPECT_FALSE(is_close(actual.at(name), expected.at(name), 1e-5)) << name;
    }
  }
}

// Winograd's transforms magnify rounding, the more so the longer the sum.
TEST_P(Conv, WinogradKeepsTheToleranceOverLongSums) {
  HT_SKIP_IF_BRIEF();
  for (const ConvCase& c : {ConvCase{"channels_512", {1, 8, 4, 512}, {512, 3, 3}, {1, 1, 1, 1}},
                            {"inputs_2560", {1, 8, 8, 2560}, {16, 3, 3}, {1, 1, 1, 1}},
                            {"outputs_2560", {1, 8, 8, 16}, {2560, 3, 3}, {1, 1, 1, 1}},
                            {"many_pixels", {2, 128, 128, 16}, {16, 3, 3}, {1, 1, 1, 1}}})
    expect_matches_fp64(c, HT_FLOAT32);
}

// The tiles' count decides when weights are transformed, and how a weight gradient is cut up. The
// direct engine, which is checked against fp64 above, is quick enough to be the reference.
TEST_P(Conv, LargeWinogradLayersMatchTheDirectEngineAndEachSampleAlone) {
  if (backend().is_gpu()) GTEST_SKIP() << "only the CPU has Winograd's engine";
  for (const ConvCase& c : {ConvCase{"few_weights", {3, 22, 23, 140}, {70, 3, 3}, {1, 1, 1, 1}},
                            {"many_weights", {3, 22, 23, 150}, {450, 3, 3}, {1, 1, 1, 1}},
                            {"many_tiles", {2, 45, 50, 140}, {130, 3, 3}, {1, 1, 1, 1}}}) {
    SCOPED_TRACE(c.name);
    ConvInputs in = make_conv_inputs(c), direct = in;
    direct.desc.algorithm = HT_CONV_DIRECT;
    const Results batch = run_conv(in, stream);
    expect_close(batch, run_conv(direct, stream));
    for (Array* array : {&in.x, &in.sample_bias, &in.residual, &in.dy, &in.dx_residual})
      *array = array->sliced(0, 1, 1);
    const Results alone = run_conv(in, stream);
    for (const char* name : {"y", "dx"})
      EXPECT_TRUE(has_same_bits(alone.at(name), batch.at(name).sliced(0, 1, 1))) << name;
  }
}

TEST_P(Conv, MatchesFp64ForRandomLayersLayoutsAndOptions) {
  for_each_seed(300, [&](Random& random) {
    const ConvCase c = random_conv_case(random);
    const ht_dtype dtype = random.float_dtype();
    const ht_dtype sum_dtype = random.same_or_fp32(dtype);
    ConvInputs in = make_conv_inputs(c, dtype, sum_dtype);
    for (Array* optional : {&in.bias, &in.sample_bias, &in.residual, &in.dx_residual})
      if (random.coin()) *optional = {};
    expect_close(run_conv(in, stream, mixed_layouts(random), sum_dtype), reference_conv(in));
  });
}

TEST_P(Conv, NoDescMeansUnitStridesOneGroupAndNoPadding) {
  const ConvInputs in = unfused(make_conv_inputs({"defaults", {2, 5, 6, 4}, {6, 3, 2}}));
  const Tensor y = Tensor::like(in.dy);
  kConvForward.run({.x = Tensor(in.x), .weight = Tensor(in.w), .y = y}, stream);
  EXPECT_TRUE(is_close(y.read(), reference_conv(in).at("y")));
}

TEST_P(Conv, BitsIgnoreThreadsAndLayout) {
  for (const ConvCase& c : kEngineCases)
    for_each_float([&](ht_dtype dtype) {
      SCOPED_TRACE(c.name);
      const ConvInputs in = make_conv_inputs(c, dtype);
      expect_bits_ignore_threads_and_layout(backend(), [&](const Stream& on, Layouts layouts) {
        return run_conv(in, on, layouts, HT_FLOAT32);
      });
    });
}

TEST_P(Conv, SampleInABatchEqualsThatSampleAlone) {
  for (const ConvCase& c : kEngineCases) {
    SCOPED_TRACE(c.name);
    const ConvInputs in = make_conv_inputs(c);
    expect_samples_equal_alone(run_conv(in, stream), {"y", "dx", "dsample_bias"}, [&](int64_t n) {
      ConvInputs one = in;
      for (Array* array : {&one.x, &one.sample_bias, &one.residual, &one.dy, &one.dx_residual})
        *array = array->sliced(0, n, 1);
      return run_conv(one, stream);
    });
  }
}

TEST_P(Conv, ResidualsMayBeTheOutputsAndEachGradientIsOptional) {
  for (const ConvCase& c : kEngineCases)
    for_each_float([&](ht_dtype dtype) {
      SCOPED_TRACE(c.name);
      const ConvInputs in = make_conv_inputs(c, dtype);
      const Tensor x(in.x), w(in.w), dy(in.dy), y(in.residual), dx(in.dx_residual);
      const Tensor dw = Tensor::like(in.w);
      const Tensor dbias = Tensor::like(in.bias);
      const Tensor dsample_bias = Tensor::like(in.sample_bias);
      kConvForward.run({.desc = &in.desc,
                        .x = x,
                        .weight = w,
                        .bias = Tensor(in.bias),
                        .sample_bias = Tensor(in.sample_bias),
                        .residual = y,
                        .y = y},
                       stream);
      for (ht_conv2d_backward_args args : {ht_conv2d_backward_args{.dx_residual = dx, .dx = dx},
                                           {.dweight = dw},
                                           {.dbias = dbias},
                                           {.dsample_bias = dsample_bias}}) {
        args.desc = &in.desc;
        args.x = x;
        args.weight = w;
        args.dy = dy;
        kConvBackward.run(args, stream);
      }
      expect_same_bits(run_conv(in, stream), {{"y", y.read()},
                                              {"dx", dx.read()},
                                              {"dw", dw.read()},
                                              {"dbias", dbias.read()},
                                              {"dsample_bias", dsample_bias.read()}});
    });
}

TEST_P(Conv, DirectAlgorithmKeepsANanInsideItsWindow) {
  ConvInputs in =
      make_conv_inputs({"nan", {1, 12, 12, 16}, {16, 3, 3}, {1, 1, 1, 1}, {}, 1, HT_CONV_DIRECT});
  in.x(0, 5, 6, 3) = in.dy(0, 8, 2, 1) = NAN;
  const Results actual = run_conv(in, stream);
  const Results expected = reference_conv(in);
  const auto is_nan = [](double value) { return std::isnan(value) ? 1.0 : 0.0; };
  for (const char* name : {"y", "dx"})
    EXPECT_TRUE(has_same_bits(actual.at(name).mapped(is_nan), expected.at(name).mapped(is_nan)));
}

// A dimension of size 1 has no meaningful stride, so the layout cannot be guessed from strides.
TEST_P(Conv, C2LayoutsThatSizeOneDimensionsMakeAmbiguous) {
  for (const ConvCase& c : {ConvCase{"one_channel", {1, 100, 100, 1}, {64, 3, 3}, {1, 1, 1, 1}},
                            {"one_pixel", {8, 1, 1, 16}, {64, 3, 3}, {1, 1, 1, 1}}}) {
    const ConvInputs in = unfused(make_conv_inputs(c));
    const Results expected = reference_conv(in);
    const Tensor dy(in.dy);
    for (const Layout x_layout : {Layout::dense, Layout::channels_first})
      for (const Layout w_layout : {Layout::dense, Layout::channels_first}) {
        const Tensor x(in.x, x_layout), w(in.w, w_layout);
        const Tensor y = Tensor::like(in.dy, x_layout);
        const Tensor dx = Tensor::like(in.x, x_layout);
        const Tensor dw = Tensor::like(in.w, w_layout);
        kConvForward.run({.desc = &in.desc, .x = x, .weight = w, .y = y}, stream);
        kConvBackward.run(
            {.desc = &in.desc, .x = x, .weight = w, .dy = dy, .dx = dx, .dweight = dw}, stream);
        EXPECT_TRUE(is_close(y.read(), expected.at("y"))) << c.name;
        EXPECT_TRUE(is_close(dx.read(), expected.at("dx"))) << c.name;
        EXPECT_TRUE(is_close(dw.read(), expected.at("dw"))) << c.name;
      }
  }
}

TEST_P(Conv, C3PaddingAtTheBottomAndRightOnly) {
  for_each_float([&](ht_dtype dtype) {
    ConvInputs in =
        unfused(make_conv_inputs({"ramp", {1, 4, 4, 1}, {1, 3, 3}, {0, 1, 0, 1}, {2, 2}}, dtype));
    std::iota(in.x.values.begin(), in.x.values.end(), 0);
    std::ranges::fill(in.w.values, 1);
    EXPECT_TRUE(has_same_bits(run_conv(in, stream).at("y"), Array({1, 2, 2, 1}, {45, 39, 66, 50})));
  });
}

TEST_P(Conv, C4InputSmallerThanTheKernel) {
  for_each_float([&](ht_dtype dtype) {
    for (const int64_t outputs : {3, 6}) {
      expect_matches_fp64({"1x3", {1, 2, 2, 3}, {outputs, 1, 3}, {0, 0, 0, 1}, {2, 2}, 3}, dtype);
      expect_matches_fp64({"3x1", {1, 2, 2, 3}, {outputs, 3, 1}, {0, 1, 0, 0}, {2, 2}, 3}, dtype);
    }
  });
  const auto desc = sized<ht_conv2d_desc>({.groups = 3});
  EXPECT_TRUE(refused(kConvForward.attempt({.desc = &desc,
                                            .x = Tensor(HT_FLOAT32, {1, 2, 2, 3}),
                                            .weight = Tensor(HT_FLOAT32, {3, 3, 3, 1}),
                                            .y = Tensor(HT_FLOAT32, {1, 1, 1, 3})},
                                           stream),
                      {"3x3", "2x2"}));
}

TEST_P(Conv, RefusesOperandsThatDoNotFit) {
  const Tensor x(HT_FLOAT32, {2, 5, 7, 4});
  const Tensor w(HT_FLOAT32, {6, 3, 3, 4});
  const Tensor y(HT_FLOAT32, {2, 3, 5, 6});
  const auto forward = [&](ht_conv2d_forward_args args) {
    return kConvForward.attempt(args, stream);
  };
  const auto with_desc = [&](ht_conv2d_desc desc) {
    desc = sized(desc);
    return forward({.desc = &desc, .x = x, .weight = w, .y = y});
  };
  EXPECT_TRUE(
      refused(forward({.x = x.transposed(1, 3), .weight = w, .y = y}),
              {"ht_conv2d_forward", "x is [2,4,7,5]", "weight is [6,3,3,4]", "channels-first"}));
  EXPECT_TRUE(refused(forward({.x = x, .weight = Tensor(HT_BFLOAT16, w.shape()), .y = y}),
                      {"weight is bf16", "fp32"}));
  EXPECT_TRUE(refused(forward({.x = x, .weight = w, .bias = Tensor(HT_FLOAT32, {4}), .y = y}),
                      {"bias is [4]", "[6]"}));
  EXPECT_TRUE(
      refused(forward({.x = x, .weight = w, .sample_bias = Tensor(HT_FLOAT32, {1, 6}), .y = y}),
              {"sample_bias is [1,6]", "[2,6]"}));
  EXPECT_TRUE(
      refused(forward({.x = x, .weight = w, .residual = x, .y = y}), {"residual is [2,5,7,4]"}));
  EXPECT_TRUE(refused(with_desc({.pad_top = 1}), {"y is [2,3,5,6]", "[2,4,5,6]"}));
  EXPECT_TRUE(refused(with_desc({.pad_left = -1}), {"pad_left is -1"}));
  EXPECT_TRUE(refused(with_desc({.stride_w = -2}), {"stride_w is -2"}));
  EXPECT_TRUE(refused(with_desc({.groups = 4}), {"groups = 4", "6 output channels"}));
  EXPECT_TRUE(refused(with_desc({.algorithm = 7}), {"algorithm is 7"}));
  EXPECT_TRUE(refused(with_desc({.y_first_row = 2}), {"y_first_row is 2", "whole_height is 0"}));
  EXPECT_TRUE(y.is_untouched());

  EXPECT_TRUE(refused(kConvBackward.attempt({.x = x, .weight = w, .dy = y, .dx = x}, stream),
                      {"ht_conv2d_backward", "dx overlaps x"}));
  EXPECT_TRUE(refused(
      kConvBackward.attempt(
          {.x = x, .weight = w, .dy = y, .dweight = Tensor(HT_FLOAT32, {6, 4, 3, 3})}, stream),
      {"dweight is [6,4,3,3]", "[6,3,3,4]"}));
  EXPECT_TRUE(x.is_untouched());
}

}  // namespace
}  // namespace ht::test

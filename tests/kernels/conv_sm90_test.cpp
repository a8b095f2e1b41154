// What only Hopper's convolution kernels have. The other suites also run on them, as cuda_sm90.
#include "tests/kernels/conv_runner.hpp"
#include "tests/support/kernel_log.hpp"

namespace ht::test {
namespace {

class HopperConv : public BackendTest {
 protected:
  Results run_with(const char* kernel, const ConvInputs& in) {
    check(ht_stream_prefer(stream, nullptr, kernel));
    KernelLog log(stream);
    Results results = run_conv(in, stream);
    EXPECT_EQ(log.entries.at(0).kernel, kernel);
    EXPECT_EQ(log.entries.at(1).kernel, "sm90");  // the weight gradient has one tile
    EXPECT_EQ(log.entries.at(2).kernel, kernel);
    return results;
  }

  void expect_tiles_agree(const ConvCase& c, std::initializer_list<const char*> kernels) {
    for (const ht_dtype dtype : {HT_BFLOAT16, HT_FLOAT16}) {
      const ConvInputs in = make_conv_inputs(c, dtype);
      Results first;
      for (const char* kernel : kernels) {
        SCOPED_TRACE(kernel);
        const Results found = run_with(kernel, in);
        first.empty() ? expect_close(first = found, reference_conv(in))
                      : expect_same_bits(found, first);
      }
    }
  }
};
HT_ON_HOPPER(HopperConv);

// With two multiprocessors, each warpgroup has several turns, and the last wave is halved.
TEST_P(HopperConv, TilesOfNineTapsGiveTheSameBits) {
  expect_tiles_agree({"nine", {1, 49, 6, 72}, {136, 3, 3}, {1, 0, 0, 1}},
                     {"sm90-1x8x32", "sm90-2x8x16", "sm90-3x8x8"});
}

TEST_P(HopperConv, TilesOfListedTapsGiveTheSameBits) {
  expect_tiles_agree({"strided", {3, 35, 9, 72}, {56, 3, 3}, {0, 1, 0, 1}, {2, 2}},
                     {"sm90-1x8x32", "sm90-2x8x16"});
}

TEST_P(HopperConv, TilesOf96Filters) {
  expect_tiles_agree({"wan", {1, 50, 5, 88}, {72, 3, 3}, {1, 1, 1, 1}}, {"sm90"});
}

// The weight gradient's blocks take whole tiles, and then a part, and their rings go round.
TEST_P(HopperConv, TilesOfWeightsAreSplit) {
  expect_tiles_agree({"split", {2, 58, 7, 136}, {8, 3, 3}, {1, 1, 1, 1}}, {"sm90"});
}

TEST_P(HopperConv, MatchesFp64ForRandomLayersTilesAndLayouts) {
  for_each_seed(100, [&](Random& random) {
    const int32_t stride = random.between(1, 2);
    const bool nine = stride == 1 && random.coin();
    const auto taps = [&] { return nine ? 3 : random.between(stride, 2 * stride); };
    const auto pad = [&] { return random.between(0, 3); };
    const ConvCase c{
        "random",
        {random.between(1, 4), random.between(4, 19), random.between(4, 41), random.between(1, 75)},
        {random.between(1, 100), taps(), taps()},
        {pad(), pad(), pad(), pad()},
        {stride, stride}};
    const ht_dtype dtype = random.coin() ? HT_BFLOAT16 : HT_FLOAT16;
    const ht_dtype sum_dtype = random.same_or_fp32(dtype);
    ConvInputs in = make_conv_inputs(c, dtype, sum_dtype);
    for (Array* optional : {&in.bias, &in.sample_bias, &in.residual, &in.dx_residual})
      if (random.coin()) *optional = {};
    constexpr const char* kKernels[] = {"sm90", "sm90-1x8x32", "sm90-2x8x16", "sm90-3x8x8"};
    check(ht_stream_prefer(stream, nullptr, kKernels[random.between(0, nine ? 3 : 2)]));
    KernelLog log(stream);
    expect_close(run_conv(in, stream, random.coin() ? mixed_layouts(random) : Layouts(), sum_dtype),
                 reference_conv(in));
    EXPECT_EQ(log.entries.at(0).reason, "tuned");
  });
}

// With two multiprocessors, the sums restart within a part of a tile, and within a whole one.
TEST_P(HopperConv, WeightGradientRestartsItsSums) {
  for (const ConvCase& c :
       {ConvCase{"parts", {1, 200, 200, 8}, {8, 2, 1}}, {"whole", {1, 136, 136, 72}, {8, 1, 2}}}) {
    const ConvInputs in = make_conv_inputs(c, HT_BFLOAT16);
    const Tensor dw(HT_FLOAT32, in.w.shape);
    kConvBackward.run(
        {.x = Tensor(in.x), .weight = Tensor(in.w), .dy = Tensor(in.dy), .dweight = dw}, stream);
    EXPECT_TRUE(is_close(dw.read(), reference_conv(in).at("dw"), 1e-4)) << c.name;
  }
}

}  // namespace
}  // namespace ht::test

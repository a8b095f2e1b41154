#include "tests/kernels/conv_runner.hpp"
#include "tests/support/buffer.hpp"
#include "tests/support/kernel_log.hpp"

namespace ht::test {
namespace {

class Cudnn : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped()) return;
    if (describe_gpu().cudnn_version == 0) GTEST_SKIP() << "cuDNN 9 is absent";
    check(ht_stream_prefer(stream, nullptr, "cudnn"));
  }
};
HT_ON_A_GPU(Cudnn);

constexpr double kRoundings = 2;  // before the biases and the residual are added, and after

TEST_P(Cudnn, MatchesFp64AndRepeats) {
  for_each_seed(60, [&](Random& random) {
    const auto pad = [&] { return random.between(0, 2); };
    const ConvCase c{
        "vendor",
        {random.between(1, 2), random.between(4, 9), random.between(4, 9), random.between(1, 20)},
        {random.between(1, 20), random.between(1, 4), random.between(1, 4)},
        {pad(), pad(), pad(), pad()},
        {random.between(1, 2), random.between(1, 3)}};
    const ht_dtype dtype = random.coin() ? HT_BFLOAT16 : HT_FLOAT16;
    const ht_dtype sum_dtype = random.same_or_fp32(dtype);
    ConvInputs in = make_conv_inputs(c, dtype, sum_dtype);
    in.desc.allow_vendor = 1;
    if (random.coin()) in.bias = in.sample_bias = in.residual = in.dx_residual = {};
    KernelLog log(stream);
    const Results found = run_conv(in, stream, {}, sum_dtype);
    // The real one may have only its generic engine for so small a layer.
    if (is_simulated(backend().device)) {
      EXPECT_EQ(log.take_kernels(), "cudnn cudnn cudnn");
    }
    expect_close(found, reference_conv(in), kRoundings);
    expect_same_bits(run_conv(in, stream, mixed_layouts(random), sum_dtype), found);
  });
}

TEST_P(Cudnn, TheResidualMayBeTheOutput) {
  ConvInputs in =
      make_conv_inputs({"in_place", {1, 5, 6, 8}, {8, 3, 3}, {1, 1, 1, 1}}, HT_BFLOAT16);
  in.desc.allow_vendor = 1;
  in.bias = in.sample_bias = {};
  const Tensor y(in.residual);
  kConvForward.run(
      {.desc = &in.desc, .x = Tensor(in.x), .weight = Tensor(in.w), .residual = y, .y = y}, stream);
  EXPECT_TRUE(has_same_bits(y.read(), run_conv(in, stream).at("y")));
}

TEST_P(Cudnn, IsTakenOnlyIfBothTheCallAndTheTuningSaySo) {
  ConvInputs in = make_conv_inputs({"ours", {1, 5, 6, 8}, {8, 3, 3}, {1, 1, 1, 1}}, HT_BFLOAT16);
  KernelLog log(stream);
  const auto expect_ours = [&](const char* reason) {
    run_conv(in, stream);
    EXPECT_TRUE(log.entries.at(0).reason.starts_with(reason)) << log.entries[0].reason;
    EXPECT_EQ(log.take_kernels(), "sm80 sm80 sm80");
  };
  expect_ours("tuned for cudnn, but the call does not allow");
  in.desc.allow_vendor = 1;
  in.desc.whole_height = 5;
  expect_ours("tuned for cudnn, but the call does not allow");
  in.desc.whole_height = 0;
  if (is_simulated(backend().device)) {
    check(ht_stream_prefer(stream, nullptr, "cudnn-3"));
    expect_ours("tuned for cudnn-3, but cuDNN has no such");
  }
  check(ht_stream_prefer(stream, nullptr, nullptr));
  expect_ours("not sm90");
}

}  // namespace
}  // namespace ht::test

// Upsampling, an activated input and 3D, against the plain 2D reference.
#include <cmath>

#include "tests/kernels/conv_runner.hpp"
#include "tests/support/kernel_log.hpp"

namespace ht::test {
namespace {

constexpr Op kForward3d{ht_conv3d_forward_workspace, ht_conv3d_forward};
constexpr Op kBackward3d{ht_conv3d_backward_workspace, ht_conv3d_backward};
constexpr double kRoundings = 2;  // of what the prologue makes, too

// Calls visit(index in the large image, index in the small one).
template <class Visit>
void for_each_doubled(const Shape& large, const Visit& visit) {
  for (int64_t i = 0; i < count_elements(large); ++i) {
    const int64_t c = i % large[3], w = i / large[3] % large[2], row = i / large[3] / large[2];
    visit(i, (row / 2 * (large[2] / 2) + w / 2) * large[3] + c);
  }
}

using ConvPrologue = BackendTest;
HT_ON_EACH_BACKEND_AND_HOPPER(ConvPrologue);

TEST_P(ConvPrologue, UpsamplingMatchesFp64) {
  for_each_seed(50, [&](Random& random) {
    const ConvCase c{"up",
                     {random.between(0, 2), 2 * random.between(1, 6), 2 * random.between(1, 6),
                      random.between(1, 40)},
                     {random.between(1, 40), 3, 3},
                     {1, 1, 1, 1}};
    ConvInputs large = make_conv_inputs(c, random.float_dtype()), small = large;
    small.desc.upsample = 1;
    small.x = random.normal({c.x.n, c.x.h / 2, c.x.w / 2, c.x.c}, large.x.dtype);
    small.dx_residual = random.coin() ? random.normal(small.x.shape, large.x.dtype) : Array();
    large.dx_residual = {};
    for_each_doubled(large.x.shape,
                     [&](int64_t i, int64_t j) { large.x.values[i] = small.x.values[j]; });
    Results expected = reference_conv(large);
    Array dx = small.dx_residual ? small.dx_residual : Array(small.x.shape);
    for_each_doubled(large.x.shape,
                     [&](int64_t i, int64_t j) { dx.values[j] += expected["dx"].values[i]; });
    expected["dx"] = dx;
    expect_close(run_conv(small, stream, mixed_layouts(random)), expected, kRoundings);
  });
}

TEST_P(ConvPrologue, ActivationMatchesFp64) {
  for_each_seed(50, [&](Random& random) {
    ConvInputs given = make_conv_inputs(random_conv_case(random), random.float_dtype()),
               activated = given;
    given.desc.input_activation = HT_ACTIVATION_SILU;
    const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
    activated.x = given.x.mapped([&](double x) { return x * sigmoid(x); });
    activated.dx_residual = {};
    Results expected = reference_conv(activated);
    for (int64_t i = 0; i < given.x.size(); ++i)
      expected["dx"].values[i] *=
          sigmoid(given.x.values[i]) * (1 + given.x.values[i] * (1 - sigmoid(given.x.values[i])));
    expected["dx"].add(given.dx_residual);
    expect_close(run_conv(given, stream, mixed_layouts(random)), expected, kRoundings);
  });
}

TEST_P(ConvPrologue, RefusesUpsamplingForOtherLayers) {
  const auto desc = sized(ht_conv2d_desc{.upsample = 1});
  const Tensor x(HT_FLOAT32, {1, 2, 2, 4}), w(HT_FLOAT32, {4, 1, 1, 4}),
      y(HT_FLOAT32, {1, 4, 4, 4});
  EXPECT_TRUE(failed_with(
      HT_UNSUPPORTED, kConvForward.attempt({.desc = &desc, .x = x, .weight = w, .y = y}, stream),
      {"weight is [4,1,1,4]", "3x3"}));
}

struct Video {
  ht_conv2d_desc frame;
  ht_conv3d_desc desc;
  Array x, w, bias, dy;  // dy also serves as the residual
};

Video make_video(const ConvCase& c, int64_t frames, int64_t taps, ht_conv3d_desc desc,
                 ht_dtype dtype, Random& random) {
  const ConvInputs image = make_conv_inputs(c, dtype);
  const auto with_time = [&](Shape shape, int64_t count) {
    shape.insert(shape.begin() + 1, count);
    return random.normal(shape, dtype);
  };
  const int64_t outputs = (frames + desc.pad_front + desc.pad_back - taps) / desc.stride_t + 1;
  return {image.desc,
          sized(desc),
          with_time(image.x.shape, frames),
          with_time(image.w.shape, taps),
          image.bias,
          with_time(image.dy.shape, outputs)};
}

Results run(Video in, const Stream& stream, Layouts layouts = {}) {
  in.desc.frame = &in.frame;
  const auto like = [&](const Array& values) { return Tensor::like(values, layouts.next()); };
  const Tensor x(in.x, layouts.next()), w(in.w, layouts.next()),
      y = like(in.dy), dx = like(in.x), dw = like(in.w), dbias = like(in.bias);
  kForward3d.run(
      {0, &in.desc, x, w, Tensor(in.bias, layouts.next()), Tensor(in.dy, layouts.next()), y},
      stream);
  kBackward3d.run({0, &in.desc, x, w, Tensor(in.dy, layouts.next()), dx, dw, dbias}, stream);
  return {{"y", y.read()}, {"dx", dx.read()}, {"dw", dw.read()}, {"dbias", dbias.read()}};
}

Results reference(const Video& in) {
  Results all{{"y", in.bias.broadcast_to(in.dy.shape)},
              {"dx", Array(in.x.shape)},
              {"dw", Array(in.w.shape)},
              {"dbias", Array(in.bias.shape)}};
  all["y"].add(in.dy);
  const auto frame = [](const Array& video, int64_t index) {
    Array image = video.sliced(1, index, 1);
    image.shape.erase(image.shape.begin() + 1);
    return image;
  };
  const auto add = [&](const char* name, Array image, int64_t index) {
    image.shape.insert(image.shape.begin() + 1, 1);
    all[name].add(image, 1, index);
  };
  for (int64_t i = 0; i < in.dy.size(); ++i)
    all["dbias"].values[i % in.bias.size()] += in.dy.values[i];
  for (int64_t output = 0; output < in.dy.shape[1]; ++output)
    for (int64_t tap = 0; tap < in.w.shape[1]; ++tap) {
      const int64_t input = output * in.desc.stride_t + tap - in.desc.pad_front;
      if (input < 0 || input >= in.x.shape[1]) continue;
      const Results part = reference_conv({.desc = in.frame,
                                           .x = frame(in.x, input),
                                           .w = frame(in.w, tap),
                                           .dy = frame(in.dy, output)});
      add("y", part.at("y"), output);
      add("dx", part.at("dx"), input);
      add("dw", part.at("dw"), tap);
    }
  return all;
}

HT_BACKEND_SUITE(Conv3d);

TEST_P(Conv3d, MatchesFp64ForRandomLayersAndLayouts) {
  for_each_seed(60, [&](Random& random) {
    const int32_t kernel = random.between(1, 3), pad = random.between(0, 1),
                  taps = random.between(1, 3), front = random.between(0, taps);
    const ConvCase c{
        "video",
        {random.between(1, 2), random.between(3, 7), random.between(3, 7), random.between(1, 20)},
        {random.between(1, 20), kernel, kernel},
        {pad, pad, pad, 1},
        {random.between(1, 2), 1}};
    const Video in = make_video(c, std::max(taps - front, 1) + random.between(0, 4), taps,
                                {0, random.between(1, 3), front, random.between(0, 1)},
                                random.float_dtype(), random);
    expect_close(run(in, stream, mixed_layouts(random)), reference(in));
  });
}

Video expect_chunks_equal_the_whole(const ConvCase& c, const Stream& stream) {
  Random random(1);
  Video whole = make_video(c, 6, 3, {0, 1, 2}, HT_BFLOAT16, random), later = whole;
  later.desc.pad_front = 0;
  later.x = whole.x.sliced(1, 2, 4);
  later.dy = whole.dy.sliced(1, 4, 2);
  EXPECT_TRUE(
      has_same_bits(run(later, stream).at("y"), run(whole, stream).at("y").sliced(1, 4, 2)));
  return whole;
}

TEST_P(Conv3d, ChunksOfFramesEqualTheWholeBitForBit) {
  const Video whole =
      expect_chunks_equal_the_whole({"causal", {1, 6, 9, 16}, {16, 3, 3}, {1, 1, 1, 1}}, stream);
  expect_bits_ignore_threads_and_layout(
      backend(), [&](const Stream& on, Layouts layouts) { return run(whole, on, layouts); });
}

using HopperConv3d = BackendTest;
HT_ON_HOPPER(HopperConv3d);

TEST_P(HopperConv3d, FramesReadInPlaceMatchFp64) {
  for_each_seed(30, [&](Random& random) {
    const int32_t taps = random.between(1, 3), front = random.between(0, taps),
                  pad = random.between(0, 3);
    const ConvCase c{"video",
                     {random.between(1, 2), random.between(3, 10), random.between(3, 10),
                      random.between(48, 70)},
                     {random.between(48, 70), 3, 3},
                     {pad, 1, 1, pad}};
    const Video in = make_video(c, std::max(taps - front, 1) + random.between(0, 3), taps,
                                {0, 1, front, random.between(0, 1)},
                                random.coin() ? HT_BFLOAT16 : HT_FLOAT16, random);
    const KernelLog log(stream);
    expect_close(run(in, stream, random.coin() ? mixed_layouts(random) : Layouts()), reference(in));
    EXPECT_TRUE(log.entries.at(0).problem.starts_with("conv_frames"));
  });
}

TEST_P(HopperConv3d, ChunksOfFramesEqualTheWholeBitForBit) {
  for (const int64_t channels : {48, 96})
    expect_chunks_equal_the_whole({"causal", {1, 6, 9, channels}, {channels, 3, 3}, {1, 1, 1, 1}},
                                  stream);
}

// So many frames that they are stacked in several runs.
TEST_P(Conv3d, ALongVideoMatchesFp64) {
  if (is_simulated(backend().device)) GTEST_SKIP() << "too long for the simulator";
  Random random(2);
  const Video in =
      make_video({"long", {1, 256, 256, 1}, {1, 1, 1}}, 40, 15, {0, 1, 14}, HT_FLOAT32, random);
  expect_close(run(in, stream), reference(in));
}

TEST_P(Conv3d, RefusesOperandsThatDoNotFit) {
  const Tensor x(HT_FLOAT32, {1, 2, 4, 4, 3}), w(HT_FLOAT32, {5, 3, 1, 1, 3}),
      y(HT_FLOAT32, {1, 1, 4, 4, 5});
  EXPECT_TRUE(refused(kForward3d.attempt({.x = x, .weight = w, .y = y}, stream),
                      {"spans 3 frames", "input's 2"}));
  const auto causal = sized(ht_conv3d_desc{.pad_front = 2});
  EXPECT_TRUE(refused(kForward3d.attempt({.desc = &causal, .x = x, .weight = w, .y = y}, stream),
                      {"y is [1,1,4,4,5]", "[1,2,4,4,5]"}));
}

}  // namespace
}  // namespace ht::test

// Convolutions over 2.2e9 elements, where a 32-bit index would wrap. The tensors are made and
// compared by the library's own ops, as an fp64 copy of one would not fit in memory.
#include "tests/support/backend.hpp"
#include "tests/support/compare.hpp"
#include "tests/support/tensor.hpp"
#include "tests/support/workspace.hpp"

namespace ht::test {
namespace {

constexpr int64_t kSamples = 25, kHeight = 720, kWidth = 1280, kChannels = 96;

class HugeConv : public BackendTest {
 protected:
  // Adds noise that varies by sample and row to noise that varies by column and channel.
  Tensor noise(const Shape& shape) {
    Tensor sum(HT_FLOAT16, shape);
    stream.finish(ht_add(Tensor(random_.normal({shape[0], shape[1], 1, shape[3]}, HT_FLOAT16)),
                         Tensor(random_.normal({shape[2], shape[3]}, HT_FLOAT16)), sum, stream));
    return sum;
  }

  void expect_same_sample(const Tensor& batch, int64_t sample, const Tensor& alone) {
    for (int64_t row = 0; row < alone.shape()[1]; ++row) {
      const Array expected = alone.sliced(1, row, 1).read();
      ASSERT_FALSE(is_all(expected, 0)) << "row " << row;
      ASSERT_TRUE(has_same_bits(batch.sliced(0, sample, 1).sliced(1, row, 1).read(), expected))
          << "sample " << sample << ", row " << row;
    }
  }

  void expect_ends_equal_alone(ht_conv2d_desc desc, const Shape& w_shape) {
    desc = sized(desc);
    const Tensor w(random_.normal(w_shape, HT_FLOAT16, 0.1));
    const Tensor x = noise({kSamples, kHeight, kWidth, kChannels});
    const Tensor y(HT_FLOAT16,
                   {kSamples, kHeight / desc.stride_h, kWidth / desc.stride_w, w_shape[0]});
    kConvForward.run({.desc = &desc, .x = x, .weight = w, .y = y}, stream);

    const auto one_like = [](const Tensor& batch) {
      return Tensor(HT_FLOAT16, batch.sliced(0, 0, 1).shape());
    };
    const Tensor dx(HT_FLOAT16, x.shape());
    kConvBackward.run({.desc = &desc, .x = x, .weight = w, .dy = y, .dx = dx}, stream);
    for (const int64_t sample : {int64_t{0}, kSamples - 1}) {
      const Tensor x_alone = x.sliced(0, sample, 1), y_alone = one_like(y), dx_alone = one_like(x);
      kConvForward.run({.desc = &desc, .x = x_alone, .weight = w, .y = y_alone}, stream);
      kConvBackward.run({.desc = &desc, .x = x_alone, .weight = w, .dy = y_alone, .dx = dx_alone},
                        stream);
      expect_same_sample(y, sample, y_alone);
      expect_same_sample(dx, sample, dx_alone);
    }

    // With dy zero but for the last sample, dw is that sample's own.
    check(ht_fill(0, y.sliced(0, 0, kSamples - 1), stream));
    const auto dw_of = [&](int64_t first) {
      const Tensor dw(HT_FLOAT32, w_shape);
      kConvBackward.run({.desc = &desc,
                         .x = x.sliced(0, first, kSamples - first),
                         .weight = w,
                         .dy = y.sliced(0, first, kSamples - first),
                         .dweight = dw},
                        stream);
      return dw.read();
    };
    EXPECT_TRUE(is_close(dw_of(0), dw_of(kSamples - 1)));
  }

  Random random_{1};
};
HT_ON_EACH_BACKEND(HugeConv);

TEST_P(HugeConv, C1DepthwiseIndicesPast32Bits) {
  expect_ends_equal_alone({.stride_h = 2, .stride_w = 2, .groups = kChannels},
                          {kChannels, 2, 2, 1});
}

TEST_P(HugeConv, C1DenseIndicesPast32Bits) {
  expect_ends_equal_alone({.stride_h = 2, .stride_w = 2}, {16, 2, 2, kChannels});
}

TEST_P(HugeConv, C1VideoIndicesPast32Bits) {
  const auto frame = sized(ht_conv2d_desc{.stride_h = 4, .stride_w = 4});
  const auto desc = sized(ht_conv3d_desc{.stride_t = 23, .frame = &frame});
  const Tensor images = noise({kSamples, kHeight, kWidth, kChannels}),
               w(random_.normal({8, 2, 2, 2, kChannels}, HT_FLOAT16, 0.1));
  const auto convolve = [&](int64_t first, int64_t outputs) {
    const Shape shape{1, kSamples - first, kHeight, kWidth, kChannels};
    ht_tensor x = images.sliced(0, first, shape[1]).view();
    x.rank = 5;
    x.shape = shape.data();
    x.strides = nullptr;
    const Tensor y(HT_FLOAT16, {1, outputs, kHeight / 4, kWidth / 4, 8});
    Op{ht_conv3d_forward_workspace, ht_conv3d_forward}.run(
        {.desc = &desc, .x = &x, .weight = w, .y = y}, stream);
    return y.sliced(1, outputs - 1, 1).read();
  };
  const Array alone = convolve(23, 1);
  EXPECT_FALSE(is_all(alone, 0));
  EXPECT_TRUE(has_same_bits(convolve(0, 2), alone));
}

TEST_P(HugeConv, C1WinogradIndicesPast32Bits) {
  expect_ends_equal_alone(
      {.stride_h = 1, .stride_w = 1, .pad_top = 1, .pad_bottom = 1, .pad_left = 1, .pad_right = 1},
      {16, 3, 3, kChannels});
}

}  // namespace
}  // namespace ht::test

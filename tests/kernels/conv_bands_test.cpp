#include <algorithm>

#include "tests/kernels/conv_runner.hpp"

namespace ht::test {
namespace {

class ConvBands : public BackendTest {
 protected:
  Band input_rows(ht_conv2d_desc desc, const Tensor& w, int64_t height, Band outputs) {
    desc.whole_height = height;
    desc.y_first_row = outputs.first;
    Band rows{};
    check(ht_conv2d_input_rows(&desc, w, outputs.count, stream, &rows.first, &rows.count));
    return rows;
  }

  // The band's x holds `spare` more rows of NaN on each side, where the image has room for them.
  ConvInputs cut(const ConvInputs& whole, Band outputs, int64_t spare) {
    const int64_t height = whole.x.shape[1];
    const Band needed = input_rows(whole.desc, Tensor::like(whole.w), height, outputs);
    const int64_t first = std::max<int64_t>(needed.first - spare, 0);
    const int64_t end = std::min(needed.first + needed.count + spare, height);
    ConvInputs band = whole;
    band.desc.whole_height = height;
    band.desc.x_first_row = first;
    band.desc.y_first_row = outputs.first;
    const Tensor x = Tensor::like(whole.x);
    x.sliced(1, needed.first, needed.count).write(whole.x.sliced(1, needed.first, needed.count));
    band.x = x.sliced(1, first, end - first).read();
    band.residual = whole.residual.sliced(1, outputs.first, outputs.count);
    band.dy = whole.dy.sliced(1, outputs.first, outputs.count);
    return band;
  }

  void expect_bands_equal_the_whole(const ConvCase& c, ht_dtype dtype, Random& random) {
    ConvInputs whole = make_conv_inputs(c, dtype);
    whole.dx_residual = {};
    const Array y = run_conv(whole, stream).at("y");
    Results expected = reference_conv(whole);
    expected.erase("y");
    Results total;
    for (const auto& [name, values] : expected) total[name] = Array(values.shape);

    for (const Band outputs : uneven_bands(y.shape[1], 7, random)) {
      SCOPED_TRACE(testing::Message() << outputs.count << " rows from " << outputs.first);
      const ConvInputs band = cut(whole, outputs, random.coin() ? 0 : random.between(1, 5));
      const Results part = run_conv(band, stream, mixed_layouts(random), HT_FLOAT32);
      EXPECT_TRUE(has_same_bits(part.at("y"), y.sliced(1, outputs.first, outputs.count)));
      for (auto& [name, sum] : total)
        sum.add(part.at(name), 1, name == "dx" ? band.desc.x_first_row : 0);
    }
    total["dx"].dtype = dtype;
    expect_close(total, expected);
  }
};
HT_ON_EACH_BACKEND_AND_HOPPER(ConvBands);

TEST_P(ConvBands, EqualTheWholeForVaeLayers) {
  for (const ConvCase& c : {ConvCase{"winograd", {1, 37, 9, 32}, {24, 3, 3}, {1, 1, 1, 1}},
                            {"downsample", {1, 38, 10, 16}, {16, 3, 3}, {0, 1, 0, 1}, {2, 2}},
                            {"96_filters", {1, 19, 9, 40}, {72, 3, 3}, {1, 1, 1, 1}},
                            {"pointwise", {2, 19, 5, 24}, {16, 1, 1}},
                            {"rgb_output", {1, 21, 70, 16}, {3, 3, 3}, {1, 1, 1, 1}},
                            {"depthwise", {1, 23, 6, 20}, {20, 5, 5}, {2, 2, 2, 2}, {}, 20}})
    for_each_float([&](ht_dtype dtype) {
      SCOPED_TRACE(c.name);
      Random random(dtype);
      expect_bands_equal_the_whole(c, dtype, random);
    });
}

TEST_P(ConvBands, EqualTheWholeForRandomLayers) {
  for_each_seed(150, [&](Random& random) {
    const ConvCase c = random_conv_case(random);
    expect_bands_equal_the_whole(c, random.float_dtype(), random);
  });
}

// With this many channels the engine depends on the height, which must be the whole image's.
TEST_P(ConvBands, TakeTheAlgorithmOfTheWholeImage) {
  HT_SKIP_IF_BRIEF();
  const ConvInputs whole = make_conv_inputs({"wide", {1, 32, 1, 528}, {512, 3, 3}, {1, 1, 1, 1}});
  ConvInputs band = cut(whole, {9, 2}, 0);
  band.dx_residual = {};
  EXPECT_TRUE(has_same_bits(run_conv(band, stream).at("y"),
                            run_conv(whole, stream).at("y").sliced(1, 9, 2)));
}

TEST_P(ConvBands, EmptyBandContributesZeros) {
  for_each_seed(20, [&](Random& random) {
    ConvInputs whole = make_conv_inputs(random_conv_case(random));
    whole.dx_residual = {};
    const Results part = run_conv(cut(whole, {1, 0}, random.between(0, 2)), stream);
    for (const auto& [name, values] : part) EXPECT_TRUE(is_all(values, 0)) << name;
  });
}

TEST_P(ConvBands, DirectAlgorithmNeedsOnlyTheWindowsRows) {
  const auto desc = sized<ht_conv2d_desc>(
      {.stride_h = 2, .pad_top = 1, .pad_bottom = 1, .algorithm = HT_CONV_DIRECT});
  const Tensor w(HT_FLOAT32, {32, 3, 3, 32});
  const auto rows = [&](Band outputs) {
    const Band found = input_rows(desc, w, 21, outputs);
    return Shape{found.first, found.count};
  };
  EXPECT_EQ(rows({0, 2}), (Shape{0, 4}));
  EXPECT_EQ(rows({3, 2}), (Shape{5, 5}));
  EXPECT_EQ(rows({10, 1}), (Shape{19, 2}));
}

TEST_P(ConvBands, RefuseAShortHaloAndRowsOutsideTheImage) {
  const ConvInputs whole = make_conv_inputs({"short", {1, 20, 4, 3}, {3, 3, 3}, {1, 1, 1, 1}});
  ConvInputs band = cut(whole, {8, 4}, 0);
  const Tensor x(band.x), w(band.w);
  const Tensor y = Tensor::like(band.dy);
  const auto attempt = [&](const Tensor& rows) {
    return kConvForward.attempt({.desc = &band.desc, .x = rows, .weight = w, .y = y}, stream);
  };
  EXPECT_TRUE(refused(attempt(x.sliced(1, 0, 5)), {"5 rows from row 7", "needs 6 from row 7"}));
  band.desc.x_first_row = 8;
  EXPECT_TRUE(refused(attempt(x), {"6 rows from row 8", "needs 6 from row 7"}));
  band.desc.x_first_row = 15;
  EXPECT_TRUE(refused(attempt(x), {"6 rows from row 15", "whole_height is 20"}));
  EXPECT_TRUE(y.is_untouched());

  Band rows{};
  EXPECT_TRUE(refused(ht_conv2d_input_rows(&band.desc, w, 13, stream, &rows.first, &rows.count),
                      {"13 output rows from row 8", "has 20"}));
  EXPECT_TRUE(refused(ht_conv2d_input_rows(&whole.desc, w, 4, stream, &rows.first, &rows.count),
                      {"whole_height is 0"}));
}

}  // namespace
}  // namespace ht::test

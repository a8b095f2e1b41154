#include <cmath>

#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

constexpr Op kForward{ht_layer_norm_forward_workspace, ht_layer_norm_forward};
constexpr Op kBackward{ht_layer_norm_backward_workspace, ht_layer_norm_backward};

struct Inputs {
  ht_layer_norm_desc desc;
  Array x, branch, gate, weight, bias, scale, shift, cos, sin, dy, dsum;
};

// With everything, and a rotation of `period` channels for each `heads` rows.
Inputs make_inputs(const Shape& shape, ht_dtype dtype, Random& random, int64_t period = 0,
                   int64_t heads = 1) {
  const auto draw = [&](const Shape& of) { return random.normal(of, dtype); };
  const Shape by_sample{shape[0], shape[2]}, table{shape[1] / heads, period};
  return {sized(ht_layer_norm_desc{}),
          draw(shape),
          draw(shape),
          draw(by_sample),
          draw({shape[2]}),
          draw({shape[2]}),
          draw(by_sample),
          draw(by_sample),
          period > 0 ? draw(table) : Array(),
          period > 0 ? draw(table) : Array(),
          draw(shape),
          draw(shape)};
}

Results run(const Inputs& in, const Stream& stream, Layouts layouts = {}) {
  const auto given = [&](const Array& values) { return Tensor(values, layouts.next()); };
  const auto like = [&](const Array& values) { return Tensor::like(values, layouts.next()); };
  const Tensor x = given(in.x), branch = given(in.branch), gate = given(in.gate),
               weight = given(in.weight), bias = given(in.bias);
  const Tensor scale = given(in.scale), cos = given(in.cos), sin = given(in.sin),
               sum = like(in.branch ? in.x : Array()), y = like(in.dy);
  const Tensor stats(HT_FLOAT32, {in.x.shape[0], in.x.shape[1], 2}, layouts.next());
  kForward.run(
      {0, &in.desc, x, branch, gate, weight, bias, scale, given(in.shift), cos, sin, sum, y, stats},
      stream);
  const std::map<std::string, Tensor> d{{"dx", like(in.x)},        {"dbranch", like(in.branch)},
                                        {"dgate", like(in.gate)},  {"dweight", like(in.weight)},
                                        {"dbias", like(in.bias)},  {"dscale", like(in.scale)},
                                        {"dshift", like(in.shift)}};
  kBackward.run({0,
                 &in.desc,
                 in.branch ? sum : x,
                 branch,
                 gate,
                 weight,
                 bias,
                 scale,
                 cos,
                 sin,
                 stats,
                 given(in.dy),
                 given(in.dsum),
                 d.at("dx"),
                 d.at("dbranch"),
                 d.at("dgate"),
                 d.at("dweight"),
                 d.at("dbias"),
                 d.at("dscale"),
                 d.at("dshift")},
                stream);
  Results results{{"y", y.read()}, {"sum", sum.read()}};
  for (const auto& [name, tensor] : d) results[name] = tensor.read();
  std::erase_if(results, [](const auto& entry) { return !entry.second; });
  return results;
}

// `sum` is what was normalised, as it was rounded.
Results reference(const Inputs& in, const Array& sum) {
  const auto [samples, length, channels] = std::array{in.x.shape[0], in.x.shape[1], in.x.shape[2]};
  const auto filled = [](const Array& given, const Shape& shape, double value) {
    return given ? given : Array(shape, value);
  };
  const Array weight = filled(in.weight, {channels}, 1), bias = filled(in.bias, {channels}, 0),
              dsum = filled(in.dsum, in.x.shape, 0);
  const Array gate = filled(in.gate, {samples, channels}, 1),
              scale = filled(in.scale, gate.shape, 0), shift = filled(in.shift, gate.shape, 0);
  const Array branch = filled(in.branch, in.x.shape, 0), cos = filled(in.cos, {1, 1}, 1),
              sin = filled(in.sin, {1, 1}, 0);
  Array total(in.x.shape), y = total, dx = total, dbranch = total, dweight({channels}),
                           dbias = dweight, dgate(gate.shape), dscale = dgate, dshift = dgate;
  const auto count = static_cast<double>(channels);
  for (int64_t row = 0; row < samples * length; ++row) {
    const int64_t b = row / length, l = row % length, position = l / (length / cos.shape[0]);
    double mean = 0, variance = 0, level = 0, slope = 0;
    for (int64_t c = 0; c < channels && in.desc.rms == 0; ++c) mean += sum(b, l, c) / count;
    for (int64_t c = 0; c < channels; ++c) variance += std::pow(sum(b, l, c) - mean, 2) / count;
    const double rstd = 1 / std::sqrt(variance + (in.desc.eps == 0 ? 1e-5 : in.desc.eps));
    const auto n = [&](int64_t c) { return (sum(b, l, c) - mean) * rstd; };
    const auto z = [&](int64_t c) {
      return (n(c) * weight(c) + bias(c)) * (1 + scale(b, c)) + shift(b, c);
    };
    std::vector<double> dz(channels);
    for (int64_t c = 0; c < channels; ++c) {
      const int64_t partner = std::min(c ^ 1, channels - 1), column = c % cos.shape[1];
      const double across = (c % 2 == 0 ? -1 : 1) * sin(position, column);
      y(b, l, c) = z(c) * cos(position, column) + z(partner) * across;
      dz[c] += in.dy(b, l, c) * cos(position, column);
      dz[partner] += in.dy(b, l, c) * across;
    }
    const auto dn = [&](int64_t c) { return dz[c] * weight(c) * (1 + scale(b, c)); };
    for (int64_t c = 0; c < channels; ++c)
      level += in.desc.rms == 0 ? dn(c) / count : 0, slope += dn(c) * n(c) / count;
    for (int64_t c = 0; c < channels; ++c) {
      total(b, l, c) = in.x(b, l, c) + gate(b, c) * branch(b, l, c);
      dx(b, l, c) = (dn(c) - level - slope * n(c)) * rstd + dsum(b, l, c);
      dbranch(b, l, c) = dx(b, l, c) * gate(b, c);
      dgate(b, c) += dx(b, l, c) * branch(b, l, c);
      dshift(b, c) += dz[c];
      dscale(b, c) += dz[c] * (n(c) * weight(c) + bias(c));
      dweight(c) += dz[c] * n(c) * (1 + scale(b, c));
      dbias(c) += dz[c] * (1 + scale(b, c));
    }
  }
  return {{"y", y},          {"sum", total},       {"dx", dx},       {"dbranch", dbranch},
          {"dgate", dgate},  {"dweight", dweight}, {"dbias", dbias}, {"dscale", dscale},
          {"dshift", dshift}};
}

class LayerNorm : public BackendTest {
 protected:
  void expect_matches_fp64(const Inputs& in, Layouts layouts = {}) {
    const Results actual = run(in, stream, layouts);
    Results expected = reference(in, in.branch ? actual.at("sum") : in.x);
    std::erase_if(expected, [&](const auto& entry) { return !actual.contains(entry.first); });
    expect_close(actual, expected);
  }
};
HT_ON_EACH_BACKEND(LayerNorm);

TEST_P(LayerNorm, TilesOfEveryWidthMatchFp64) {
  Random random(1);
  for (const Shape& shape :
       {Shape{2, 150, 24}, {1, 70, 128}, {2, 11, 328}, {2, 9, 4104}, {0, 3, 8}, {2, 0, 8}})
    for_each_float([&](ht_dtype dtype) {
      SCOPED_TRACE(to_string(shape));
      expect_matches_fp64(make_inputs(shape, dtype, random, 8));
    });
}

TEST_P(LayerNorm, MatchesFp64ForRandomShapesDtypesLayoutsAndOptions) {
  for_each_seed(200, [&](Random& random) {
    const int64_t heads = random.between(1, 3), period = 2 * random.between(0, 9);
    const int64_t channels = period == 0 ? random.between(6, 300) : period * random.between(3, 9);
    Inputs in = make_inputs({random.between(1, 3), heads * random.between(2, 30), channels},
                            HT_FLOAT32, random, period, heads);
    in.desc = sized(ht_layer_norm_desc{.rms = random.coin(), .eps = random.coin() ? 0 : 0.1F});
    for (Array* optional :
         {&in.branch, &in.gate, &in.weight, &in.bias, &in.scale, &in.shift, &in.dsum})
      if (random.coin()) *optional = {};
    if (!in.branch) in.gate = {};
    for (Array* each : {&in.x, &in.branch, &in.gate, &in.weight, &in.bias, &in.scale, &in.shift,
                        &in.cos, &in.sin, &in.dy, &in.dsum})
      *each = each->rounded(random.float_dtype());
    expect_matches_fp64(in, mixed_layouts(random));
  });
}

TEST_P(LayerNorm, BitsIgnoreThreadsLayoutAndBatch) {
  Random random(2);
  const Inputs in = make_inputs({2, 200, 96}, HT_FLOAT32, random, 12, 2);
  expect_bits_ignore_threads_and_layout(
      backend(), [&](const Stream& on, Layouts layouts) { return run(in, on, layouts); });
  expect_samples_equal_alone(
      run(in, stream), {"y", "sum", "dx", "dbranch", "dgate", "dscale", "dshift"},
      [&](int64_t sample) {
        Inputs one = in;
        for (Array* each :
             {&one.x, &one.branch, &one.gate, &one.scale, &one.shift, &one.dy, &one.dsum})
          *each = each->sliced(0, sample, 1);
        return run(one, stream);
      });
}

TEST_P(LayerNorm, N1VarianceSurvivesALargeMean) {
  Inputs in{.desc = sized(ht_layer_norm_desc{})};
  in.dy = Random(1).normal({1, 8, 32768}, HT_FLOAT32);
  in.x = in.dy.mapped([](double noise) { return 100 + 0.01 * noise; }).rounded(HT_FLOAT32);
  EXPECT_TRUE(is_within(run(in, stream).at("y"), reference(in, in.x).at("y"), 5e-3));
}

TEST_P(LayerNorm, N2SquaresPastTheRangeOfFp16) {
  for (const int32_t rms : {0, 1}) {
    Inputs in{.desc = sized(ht_layer_norm_desc{.rms = rms})};
    in.x = in.dy = Random(1).normal({1, 4, 4096}, HT_FLOAT16);
    for (int64_t i = 0; i < in.x.size(); ++i) in.x.values[i] = i % 2 == 0 ? 1000 : -1000;
    expect_matches_fp64(in);
  }
}

TEST_P(LayerNorm, N4ConstantRowsDoNotDrift) {
  Inputs in{.desc = sized(ht_layer_norm_desc{}), .bias = Array({5001}, 0.5).rounded(HT_FLOAT32)};
  in.x = in.dy = Array({1, 32, 5001}).rounded(HT_FLOAT32);
  for (int64_t i = 0; i < in.x.size(); ++i)
    in.x.values[i] = 0.1F * static_cast<float>(int64_t{i / 5001 + 1});
  const Results actual = run(in, stream);
  EXPECT_TRUE(is_all(actual.at("y"), 0.5, 1e-3));
  EXPECT_TRUE(is_all(actual.at("dx"), 0, 1));
}

TEST_P(LayerNorm, RefusesOperandsThatDoNotFit) {
  const Tensor x(HT_FLOAT32, {2, 6, 8}), y(HT_FLOAT16, x.shape()), table(HT_FLOAT32, {4, 8}),
      gate(HT_FLOAT32, {2, 8});
  const auto attempt = [&](ht_layer_norm_forward_args args) {
    args.x = x;
    args.y = y;
    return kForward.attempt(args, stream);
  };
  const auto desc = sized(ht_layer_norm_desc{.eps = -1});
  EXPECT_TRUE(refused(attempt({.desc = &desc}), {"ht_layer_norm_forward", "eps is -1"}));
  EXPECT_TRUE(refused(attempt({.weight = Tensor(HT_FLOAT32, {6})}), {"weight is [6]", "[8]"}));
  EXPECT_TRUE(refused(attempt({.scale = table}), {"scale is [4,8]", "[2,8]"}));
  EXPECT_TRUE(refused(attempt({.gate = gate}), {"gate is given", "branch is null"}));
  EXPECT_TRUE(refused(attempt({.branch = x}), {"branch is given", "sum is null"}));
  EXPECT_TRUE(refused(attempt({.cos = table}), {"sin is null"}));
  EXPECT_TRUE(refused(attempt({.cos = table, .sin = table}), {"cos is [4,8]", "P must divide L"}));
  EXPECT_TRUE(y.is_untouched());
}

}  // namespace
}  // namespace ht::test

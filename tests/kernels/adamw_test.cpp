#include <algorithm>
#include <cmath>

#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

struct Settings {
  const char* name;
  ht_adamw_args args;
  float gradient_scale = 1;
};

constexpr Settings kSettings[] = {
    {"plain", {.beta1 = 0.9, .beta2 = 0.999}},
    {"decay", {.beta1 = 0.9, .beta2 = 0.95, .eps = 0.01, .weight_decay = 0.1}},
    {"no_momentum", {.beta1 = 0, .beta2 = 0}},
    {"clipped", {.beta1 = 0.9, .beta2 = 0.999, .max_norm = 1}, 0.25F},
    {"below_the_clip", {.beta1 = 0.9, .beta2 = 0.999, .max_norm = 100}, 0.25F},
    {"gradients_near_the_default_eps", {.beta1 = 0.9, .beta2 = 0.999}, 1e-8F},
};
constexpr const Settings& kClipped = kSettings[3];
constexpr double kAverageDecay = 0.75;

// What changes from step to step.
struct Step {
  int number;
  float rate, gradient_norm;
};

Tensor scalar(double value, ht_dtype dtype = HT_FLOAT32) {
  return Tensor(Array({}, value).rounded(dtype));
}

struct Parameter {
  Tensor value, gradient, first_moment, second_moment;
  Tensor average, copy;  // absent at first

  Parameter(int64_t size, ht_dtype dtype, ht_dtype gradient_dtype, Layouts layouts = {})
      : value(Random(size).normal({size}, dtype, 0.1), layouts.next()),
        gradient(Random(size + 1).normal({size}, gradient_dtype), layouts.next()),
        first_moment(Array({size}).rounded(HT_FLOAT32), layouts.next()),
        second_moment(Array({size}).rounded(HT_FLOAT32), layouts.next()) {}

  Results read() const {
    return {{"p", value.read()}, {"m", first_moment.read()}, {"v", second_moment.read()}};
  }
};

ht_tensor or_zeros(const ht_tensor* tensor) { return tensor != nullptr ? *tensor : ht_tensor{}; }

// Waits for the step, and gives the status of the call or else of the stream.
ht_status take_step(const Settings& settings, Step step, const std::vector<Parameter>& parameters,
                    const Stream& stream) {
  std::vector<ht_adamw_tensors> tensors;
  tensors.reserve(parameters.size());
  for (const Parameter& p : parameters)
    tensors.push_back({p.value.view(), p.gradient.view(), p.first_moment.view(),
                       p.second_moment.view(), or_zeros(p.average), or_zeros(p.copy)});
  const Tensor average_decay = scalar(kAverageDecay);
  const Tensor rate = scalar(step.rate), number = scalar(step.number, HT_INT64);
  const Tensor scale = settings.gradient_scale != 1 ? scalar(settings.gradient_scale) : Tensor();
  const Tensor norm = step.gradient_norm != 0 ? scalar(step.gradient_norm) : Tensor();
  ht_adamw_args args = sized(settings.args);
  args.count = static_cast<int32_t>(tensors.size());
  args.tensors = tensors.data();
  args.rate = rate;
  args.average_decay = average_decay;
  args.step = number;
  args.gradient_scale = scale;
  args.gradient_norm = norm;
  const ht_status status = ht_adamw_step(&args, stream);
  return status != HT_OK ? status : ht_stream_sync(stream);
}

void reference_step(const Settings& settings, Step step, const Array& gradient, Results& state) {
  const ht_adamw_args& a = settings.args;
  const double clip = a.max_norm > 0 ? std::min(1.0, a.max_norm / (step.gradient_norm + 1e-6)) : 1;
  const double first_correction = 1 - std::pow(a.beta1, step.number);
  const double second_correction = 1 - std::pow(a.beta2, step.number);
  Array &p = state.at("p"), &m = state.at("m"), &v = state.at("v");
  for (int64_t i = 0; i < gradient.size(); ++i) {
    const double g = gradient(i) * settings.gradient_scale * clip;
    m(i) = a.beta1 * m(i) + (1 - a.beta1) * g;
    v(i) = a.beta2 * v(i) + (1 - a.beta2) * g * g;
    p(i) = p(i) * (1 - step.rate * a.weight_decay) -
           step.rate * (m(i) / first_correction) /
               (std::sqrt(v(i) / second_correction) + (a.eps != 0 ? a.eps : 1e-8));
  }
}

HT_BACKEND_SUITE(AdamW);

TEST_P(AdamW, MatchesFp64OverSeveralSteps) {
  for (const Settings& settings : kSettings) {
    SCOPED_TRACE(settings.name);
    Random random(settings.name);
    std::vector<Parameter> parameters;
    for (const int64_t size : {0, 1, 32769, 0, 17})
      parameters.emplace_back(size, HT_FLOAT32, HT_FLOAT32, mixed_layouts(random));
    for (const ht_dtype dtype : kFloatDtypes)
      for (const ht_dtype gradient_dtype : kFloatDtypes)
        parameters.emplace_back(100, dtype, gradient_dtype, mixed_layouts(random));
    std::vector<Results> expected;
    expected.reserve(parameters.size());
    for (const Parameter& parameter : parameters) expected.push_back(parameter.read());

    for (const int number : {1, 2, 3, 4, 100000}) {
      const Step step{number, number == 1 ? 0.05F : 0.02F, settings.args.max_norm > 0 ? 5.F : 0};
      for (const Parameter& parameter : parameters)
        parameter.gradient.write(random.normal(parameter.gradient.shape(), HT_FLOAT32));
      check(take_step(settings, step, parameters, stream));
      for (size_t i = 0; i < parameters.size(); ++i) {
        reference_step(settings, step, parameters[i].gradient.read(), expected[i]);
        const Results actual = parameters[i].read();
        expect_close(actual, expected[i]);
        // A half parameter is rounded at each step, so the reference goes on from there.
        if (actual.at("p").dtype != HT_FLOAT32) expected[i]["p"] = actual.at("p");
      }
    }
  }
}

// More tensors than one GPU launch takes.
TEST_P(AdamW, KeepsAnAverageAndACopyOfHundredsOfTensors) {
  Random random(1);
  std::vector<Parameter> parameters;
  std::vector<Results> expected;
  for (int i = 0; i < 600; ++i) {
    const int64_t size = i % 100 == 0 ? 5003 : random.between(1, 20);
    Layouts layouts = i % 200 == 0 ? Layouts() : mixed_layouts(random);
    Parameter& p = parameters.emplace_back(size, HT_FLOAT32, HT_FLOAT32, layouts);
    p.average = Tensor(random.normal({size}, HT_FLOAT32), layouts.next());
    p.copy = Tensor(kFloatDtypes[i % 3], {size}, layouts.next());
    Results& state = expected.emplace_back(p.read());
    reference_step(kClipped, {1, 0.01F, 5}, p.gradient.read(), state);
    state["average"] = p.average.read().mapped([](double x) { return kAverageDecay * x; });
    state["average"].add(state["p"].mapped([](double x) { return (1 - kAverageDecay) * x; }));
  }
  check(take_step(kClipped, {1, 0.01F, 5}, parameters, stream));
  check(take_step(kClipped, {2, 0.01F, NAN}, parameters, stream));
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& p = parameters[i];
    EXPECT_TRUE(is_within(p.value.read(), expected[i]["p"], 1e-6)) << i;
    EXPECT_TRUE(is_within(p.average.read(), expected[i]["average"], 1e-6)) << i;
    EXPECT_TRUE(has_same_bits(p.copy.read(), p.value.read().rounded(p.copy.view().dtype))) << i;
  }
}

TEST_P(AdamW, NormThatIsNotFiniteChangesNothing) {
  for (const Settings& settings : {kSettings[1], kClipped}) {
    const Parameter parameter(50, HT_FLOAT32, HT_FLOAT16);
    check(take_step(settings, {1, 0.1F, 5}, {parameter}, stream));
    const Results before = parameter.read();
    for (const float norm : {INFINITY, NAN}) {
      check(take_step(settings, {2, 0.1F, norm}, {parameter}, stream));
      expect_same_bits(parameter.read(), before);
    }
  }
}

TEST_P(AdamW, BitsIgnoreThreadsAndLayout) {
  expect_bits_ignore_threads_and_layout(backend(), [](const Stream& on, Layouts layouts) {
    const Parameter parameter(33001, HT_FLOAT32, HT_BFLOAT16, layouts);
    for (const int number : {1, 2}) check(take_step(kClipped, {number, 0.1F, 5}, {parameter}, on));
    return parameter.read();
  });
}

TEST_P(AdamW, ShardsEqualTheWholeBitForBit) {
  const Parameter whole(1000, HT_FLOAT32, HT_FLOAT32), sharded(1000, HT_FLOAT32, HT_FLOAT32);
  std::vector<Parameter> shards;
  Random random(1);
  for (const Band band : uneven_bands(1000, 90, random)) {
    Parameter& shard = shards.emplace_back(sharded);
    for (Tensor* tensor :
         {&shard.value, &shard.gradient, &shard.first_moment, &shard.second_moment})
      *tensor = tensor->sliced(0, band.first, band.count);
  }
  for (const int number : {1, 2}) {
    check(take_step(kClipped, {number, 0.1F, 5}, {whole}, stream));
    check(take_step(kClipped, {number, 0.1F, 5}, shards, stream));
  }
  expect_same_bits(sharded.read(), whole.read());
}

TEST_P(AdamW, RefusesBadSettingsAndChangesNothing) {
  const Parameter good(8, HT_FLOAT32, HT_FLOAT32);
  const Results before = good.read();
  const auto attempt = [&](ht_adamw_args args, const Parameter& second, int number = 1) {
    return take_step({"bad", args}, {number, 0.1F, 0}, {good, second}, stream);
  };
  Parameter other(9, HT_FLOAT32, HT_FLOAT32);
  EXPECT_TRUE(refused(attempt({.beta2 = 1}, other), {"ht_adamw_step", "beta2 is 1"}));
  EXPECT_TRUE(refused(attempt({.weight_decay = -1}, other), {"weight_decay is -1"}));
  EXPECT_TRUE(refused(attempt({.max_norm = 2}, other), {"max_norm is 2", "gradient_norm is null"}));
  Parameter bad = other;
  bad.gradient = good.gradient;
  EXPECT_TRUE(refused(attempt({}, bad), {"tensors[1]", "gradient is [8]", "[9]"}));
  bad = other;
  bad.first_moment = Tensor(HT_BFLOAT16, {9});
  EXPECT_TRUE(refused(attempt({}, bad), {"tensors[1]", "first_moment is bf16", "fp32"}));
  bad.first_moment = bad.second_moment;
  EXPECT_TRUE(refused(attempt({}, bad), {"tensors[1]", "first_moment overlaps second_moment"}));
  EXPECT_TRUE(refused(attempt({}, other, 0), {"ht_stream_sync", "step is 0"}));
  expect_same_bits(good.read(), before);
}

}  // namespace
}  // namespace ht::test

#include <array>
#include <cmath>
#include <numbers>

#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

using Words = std::array<uint32_t, 4>;

uint32_t low_word(uint64_t value) { return static_cast<uint32_t>(value); }
uint32_t high_word(uint64_t value) { return static_cast<uint32_t>(value >> 32); }

Words philox4x32_10(Words x, uint64_t key) {
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * x[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * x[2];
    x = {high_word(second) ^ x[1] ^ (low_word(key) + round * 0x9E3779B9), low_word(second),
         high_word(first) ^ x[3] ^ (high_word(key) + round * 0xBB67AE85), low_word(first)};
  }
  return x;
}

Array reference(const ht_random_desc& desc, const std::vector<uint64_t>& sequences,
                int64_t elements) {
  Array y({std::ssize(sequences), elements});
  for (int64_t n = 0; n < y.shape[0]; ++n)
    for (int64_t e = 0; e < elements; ++e) {
      const Words words = philox4x32_10(
          {low_word(e / 4), desc.purpose, low_word(sequences[n]), high_word(sequences[n])},
          desc.seed);
      const auto uniform = [&](int64_t at) { return (words[at % 4] >> 8) / 16777216.0; };
      const double radius = std::sqrt(-2 * std::log(1 - uniform(e & ~1)));
      const double angle = 2 * std::numbers::pi * uniform(e | 1);
      const double normal = radius * (e % 2 == 0 ? std::cos(angle) : std::sin(angle));
      const double value = desc.distribution == HT_RANDOM_NORMAL ? normal : uniform(e);
      y(n, e) = desc.offset + (desc.scale != 0 ? desc.scale : 1) * value;
    }
  return y;
}

Array draw(ht_random_desc desc, const std::vector<uint64_t>& sequences, int64_t elements,
           const Stream& stream, ht_dtype dtype = HT_FLOAT32, Layouts layouts = {}) {
  desc = sized(desc);
  const Tensor numbers(HT_INT64, {std::ssize(sequences)}, layouts.next());
  const Tensor y(dtype, {std::ssize(sequences), elements}, layouts.next());
  numbers.write_bits(sequences);
  stream.finish(ht_random(&desc, numbers, y, stream));
  return y.read();
}

// From Random123's kat_vectors. Only the first has a counter small enough to ask the library for;
// the others vouch for the reference.
constexpr Words kAnswerToZeros{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8};

TEST(ReferencePhilox, GivesThePublishedAnswers) {
  EXPECT_EQ(philox4x32_10({}, 0), kAnswerToZeros);
  EXPECT_EQ(philox4x32_10({~0U, ~0U, ~0U, ~0U}, UINT64_MAX),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(philox4x32_10({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0x299f31d0a4093822),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

HT_BACKEND_SUITE(Generator);

TEST_P(Generator, GivesThePublishedAnswer) {
  const Array y = draw({.distribution = HT_RANDOM_UNIFORM, .scale = 0x1p24F}, {0}, 4, stream);
  for (int i = 0; i < 4; ++i) EXPECT_EQ(y(0, i), kAnswerToZeros[i] >> 8);
}

TEST_P(Generator, FollowsTheHeadersDescription) {
  for_each_seed(60, [&](Random& random) {
    const ht_random_desc desc{.distribution = random.between(HT_RANDOM_NORMAL, HT_RANDOM_UNIFORM),
                              .seed = random.bits(),
                              .purpose = low_word(random.bits()),
                              .scale = random.coin() ? 0 : -2.5F,
                              .offset = random.coin() ? 0 : 0.75};
    std::vector<uint64_t> sequences(random.between(0, 3));
    for (uint64_t& sequence : sequences) sequence = random.bits();
    const int64_t elements = random.between(0, random.coin() ? 9 : 2100);
    const ht_dtype dtype = random.float_dtype();
    const Array y = draw(desc, sequences, elements, stream, dtype, mixed_layouts(random));
    const Array expected = reference(desc, sequences, elements);
    EXPECT_TRUE(desc.distribution == HT_RANDOM_NORMAL
                    ? is_close(y, expected)
                    : has_same_bits(y, expected.rounded(HT_FLOAT32).rounded(dtype)));
  });
}

TEST_P(Generator, ValueDependsOnItsCoordinatesAlone) {
  const ht_random_desc desc{.seed = 7, .purpose = 1};
  expect_bits_ignore_threads_and_layout(backend(), [&](const Stream& on, Layouts layouts) {
    return Results{{"y", draw(desc, {5, 9, 2}, 2051, on, HT_FLOAT32, layouts)}};
  });
  EXPECT_TRUE(
      has_same_bits(draw(desc, {9}, 1027, stream),
                    draw(desc, {5, 9, 2}, 2051, stream).sliced(0, 1, 1).sliced(1, 0, 1027)));
}

// Each limit is five standard errors.
TEST_P(Generator, HasTheMomentsOfItsDistribution) {
  constexpr int64_t kCount = 1 << 18;
  struct Moments {
    ht_distribution distribution;
    double of_power[9];
  };
  for (const Moments& expected :
       {Moments{HT_RANDOM_NORMAL, {1, 0, 1, 0, 3, 0, 15, 0, 105}},
        {HT_RANDOM_UNIFORM, {1, 1. / 2, 1. / 3, 1. / 4, 1. / 5, 1. / 6, 1. / 7, 1. / 8, 1. / 9}}}) {
    const Array y = draw({.distribution = expected.distribution, .seed = 3}, {0}, kCount, stream);
    for (int power = 1; power <= 4; ++power) {
      double sum = 0;
      for (const double value : y.values) sum += std::pow(value, power);
      const double mean = expected.of_power[power];
      EXPECT_NEAR(sum / kCount, mean,
                  5 * std::sqrt((expected.of_power[2 * power] - mean * mean) / kCount));
    }
  }
}

TEST_P(Generator, RefusesBadSettings) {
  const Tensor sequences(HT_INT64, {2}), y(HT_FLOAT32, {2, 6});
  auto desc = sized<ht_random_desc>({});
  EXPECT_TRUE(refused(ht_random(nullptr, sequences, y, stream), {"ht_random", "desc is null"}));
  EXPECT_TRUE(
      refused(ht_random(&desc, sequences.sliced(0, 0, 1), y, stream), {"sequences is [1]", "[2]"}));
  const int64_t too_long[] = {2, (int64_t{1} << 34) + 1};
  ht_tensor endless = y.view();
  endless.shape = too_long;
  EXPECT_TRUE(refused(ht_random(&desc, sequences, &endless, stream), {"17179869185"}));
  desc.distribution = 2;
  EXPECT_TRUE(refused(ht_random(&desc, sequences, y, stream), {"distribution is 2"}));
}

}  // namespace
}  // namespace ht::test

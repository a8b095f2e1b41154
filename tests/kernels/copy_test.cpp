#include <cmath>
#include <numeric>

#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

constexpr ht_dtype kHalfDtypes[] = {HT_BFLOAT16, HT_FLOAT16};

class Copy : public BackendTest {
 protected:
  // Converts in vectors and element by element. A NaN must stay one, but its payload is free.
  void expect_converts(const Tensor& from, ht_dtype dtype) {
    const Array expected = from.read().rounded(dtype);
    for (const Layout layout : {Layout::dense, Layout::gaps}) {
      const Tensor to(Array(from.shape()).rounded(dtype), layout);
      stream.finish(ht_copy(from, to, stream));
      const auto mark_nan = [](double value) { return std::isnan(value) ? 1e300 : value; };
      EXPECT_TRUE(has_same_bits(to.read().mapped(mark_nan), expected.mapped(mark_nan)))
          << dtype_name(from.view().dtype) << " to " << dtype_name(dtype);
    }
  }
};
HT_ON_EACH_BACKEND(Copy);

TEST(ReferenceRounding, GivesKnownEncodings) {
  struct Known {
    double value;
    uint64_t bf16, fp16;
  };
  for (const Known& known : {Known{1, 0x3F80, 0x3C00},
                             {-0.0, 0x8000, 0x8000},
                             {-2.5, 0xC020, 0xC100},
                             {0x1p-24, 0x3380, 0x0001},
                             {-HUGE_VAL, 0xFF80, 0xFC00}}) {
    EXPECT_EQ(encode(known.value, HT_BFLOAT16), known.bf16);
    EXPECT_EQ(encode(known.value, HT_FLOAT16), known.fp16);
    EXPECT_EQ(decode(known.bf16, HT_BFLOAT16), known.value);
    EXPECT_EQ(decode(known.fp16, HT_FLOAT16), known.value);
  }
  EXPECT_EQ(encode(65519, HT_FLOAT16), 0x7BFF);
  EXPECT_EQ(encode(65520, HT_FLOAT16), 0x7C00);
  EXPECT_EQ(encode(257, HT_BFLOAT16), encode(256, HT_BFLOAT16));
  EXPECT_EQ(encode(259, HT_BFLOAT16), encode(260, HT_BFLOAT16));
}

TEST_P(Copy, ConvertsEveryHalfValue) {
  std::vector<uint64_t> all(65536);
  std::iota(all.begin(), all.end(), 0);
  for (const ht_dtype half : kHalfDtypes)
    for (const Layout layout : {Layout::dense, Layout::reversed}) {
      const Tensor from(half, {65536}, layout);
      from.write_bits(all);
      for (const ht_dtype dtype : kFloatDtypes) expect_converts(from, dtype);
    }
}

TEST_P(Copy, RoundsEveryTieToEvenAndItsNeighboursToNearest) {
  for (const ht_dtype half : kHalfDtypes) {
    // NaNs whose payload lies below a half's bits, infinity, and the ends of fp32's range.
    std::vector<uint64_t> bits{0x7F800001, 0x7FFFFFFF, 0x7F800000, 0x7F7FFFFF, 1};
    for (uint64_t low = 0; std::isfinite(decode(low, half)); ++low) {
      const double value = decode(low, half);
      const double next = decode(low + 1, half);
      const double gap = std::isinf(next) ? value - decode(low - 1, half) : next - value;
      const uint64_t tie = encode(value + gap / 2, HT_FLOAT32);
      bits.insert(bits.end(), {encode(value, HT_FLOAT32), tie - 1, tie, tie + 1});
    }
    const Tensor from(HT_FLOAT32, {std::ssize(bits)});
    for (int sign = 0; sign < 2; ++sign) {
      from.write_bits(bits);
      expect_converts(from, half);
      for (uint64_t& value : bits) value ^= 0x80000000;
    }
  }
}

TEST_P(Copy, KeepsTheBitsOfEveryDtypeBetweenAnyLayouts) {
  for (const ht_dtype dtype : {HT_FLOAT32, HT_BFLOAT16, HT_FLOAT16, HT_INT64, HT_UINT8, HT_BOOL})
    for_each_seed(25, [&](Random& random) {
      Layouts layouts = mixed_layouts(random);
      const Shape shape{random.between(1, 3), random.between(1, 40), random.between(1, 70)};
      std::vector<uint64_t> bits(count_elements(shape));
      for (uint64_t& value : bits) value = random.bits() >> (64 - 8 * dtype_bytes(dtype));
      const Tensor from(dtype, shape, layouts.next()), to(dtype, shape, layouts.next());
      from.write_bits(bits);
      stream.finish(ht_copy(from, to, stream));
      EXPECT_TRUE(to.read_bits() == bits) << dtype_name(dtype);
    });
}

TEST_P(Copy, TransposesPastOneTile) {
  for (const Shape& shape : {Shape{130, 1100}, {2, 33, 35, 67}, {20000, 3}})
    for (const ht_dtype dtype : kFloatDtypes)
      for_each_float([&](ht_dtype from) {
        expect_converts(Tensor(Random(1).normal(shape, from), Layout::channels_first), dtype);
      });
}

TEST_P(Copy, RefusesToConvertIntegers) {
  const Tensor y(HT_FLOAT32, {3});
  EXPECT_TRUE(refused(ht_copy(Tensor(HT_INT64, {3}), y, stream), {"ht_copy", "x is int64"}));
  EXPECT_TRUE(refused(ht_copy(y, Tensor(HT_UINT8, {3}), stream), {"y is uint8"}));
}

}  // namespace
}  // namespace ht::test

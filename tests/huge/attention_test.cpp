#include "tests/support/attention.hpp"

#include "tests/support/backend.hpp"
#include "tests/support/compare.hpp"

namespace ht::test {
namespace {

AttentionTensors make_tensors(const Shape& shape) {
  Random random(1);
  const auto normal = [&] { return Tensor(random.normal(shape, HT_BFLOAT16)); };
  return {normal(), normal(), normal(), normal()};
}

HT_BACKEND_SUITE(HugeAttention);

TEST_P(HugeAttention, A5OffsetsPast32Bits) {
  const AttentionTensors dense = make_tensors({3, 2, 128, 64});
  const auto last = [](const Tensor& batch) { return Tensor(batch.sliced(0, 2, 1).read()); };
  const Results alone = run_attention(
      nullptr, {last(dense.q), last(dense.k), last(dense.v), last(dense.dout)}, stream);

  // One buffer of 4.3 GB holds the two heads of all four operands.
  const Tensor spread(HT_BFLOAT16, {3, 4 * 2, 128, 64}, {(int64_t{1} << 30) + 64, 128 * 64, 64, 1},
                      0);
  AttentionTensors tensors = dense;
  int64_t first_head = 0;
  for (Tensor* operand : {&tensors.dout, &tensors.q, &tensors.k, &tensors.v}) {
    const Array values = operand->read();
    *operand = spread.sliced(1, first_head, 2);
    operand->write(values);
    first_head += 2;
    for (const auto& [name, batch] : run_attention(nullptr, tensors, stream))
      EXPECT_TRUE(has_same_bits(batch.sliced(0, 2, 1), alone.at(name)))
          << name << " with " << first_head / 2 << " operands spread out";
  }
}

TEST_P(HugeAttention, A6RepeatedRunsHaveTheSameBits) {
  const AttentionTensors tensors = make_tensors({2, 8, 1024, 64});
  const Results first = run_attention(nullptr, tensors, stream);
  for (int repeat = 1; repeat < 30; ++repeat)
    for (const auto& [name, values] : run_attention(nullptr, tensors, stream))
      ASSERT_TRUE(has_same_bits(values, first.at(name))) << name << " in run " << repeat;
}

}  // namespace
}  // namespace ht::test

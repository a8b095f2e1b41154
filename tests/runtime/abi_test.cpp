#include <cstddef>
#include <cstdio>
#include <vector>

#include "tests/support/stream.hpp"
#include "tests/support/tensor.hpp"

extern "C" ht_status double_in_c99(float* values, int64_t count);

namespace ht::test {
namespace {

// The layout of DLPack's DLTensor on a 64-bit machine.
static_assert(offsetof(ht_tensor, device) == 8 && offsetof(ht_tensor, rank) == 16 &&
              offsetof(ht_tensor, dtype) == 20 && offsetof(ht_tensor, shape) == 24 &&
              offsetof(ht_tensor, strides) == 32 && offsetof(ht_tensor, byte_offset) == 40);

TEST(Abi, RunsAnOpFromC99) {
  std::vector<float> values{1, -2, 3.5};
  check(double_in_c99(values.data(), 3));
  EXPECT_EQ(values, (std::vector<float>{2, -4, 7}));
}

TEST(Abi, ACallbackThatThrowsGivesAStatus) {
  const Stream stream;
  check(ht_stream_watch(
      stream, [](const ht_kernel_report*, void*) { throw 1; }, nullptr));
  EXPECT_EQ(ht_fill(0, Tensor(HT_FLOAT32, {1}), stream), HT_INTERNAL);
}

TEST(Abi, ANewerCallerLearnsHowMuchWasFilled) {
  struct {
    ht_stream_desc known;
    int64_t later;
  } newer{{.struct_size = sizeof newer}, 7};
  check(ht_stream_describe(Stream(), &newer.known));
  EXPECT_EQ(newer.known.struct_size, sizeof newer.known);
  EXPECT_EQ(newer.later, 7);
}

TEST(Abi, VersionHasThreeNumbers) {
  int length = 0;
  std::sscanf(ht_version(), "%*[0-9].%*[0-9].%*[0-9]%n", &length);
  EXPECT_GE(length, 5);
  EXPECT_EQ(ht_version()[length], '\0');
}

}  // namespace
}  // namespace ht::test

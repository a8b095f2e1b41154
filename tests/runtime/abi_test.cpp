#include <cstddef>
#include <cstdio>
#include <vector>

#include "tests/support/status.hpp"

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

TEST(Abi, VersionHasThreeNumbers) {
  int length = 0;
  std::sscanf(ht_version(), "%*[0-9].%*[0-9].%*[0-9]%n", &length);
  EXPECT_GE(length, 5);
  EXPECT_EQ(ht_version()[length], '\0');
}

}  // namespace
}  // namespace ht::test

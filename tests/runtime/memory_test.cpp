#include <cstring>

#include "tests/support/status.hpp"

// Lets the test below ask for more memory than exists.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "allocator_may_return_null=1";
}
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() {
  return __asan_default_options();
}

namespace ht::test {
namespace {

constexpr ht_device kCpu{HT_DEVICE_CPU, 0};

TEST(Memory, IsAlignedWritableAndNeverNull) {
  for (const size_t bytes : {0, 1, 65, 3 << 20}) {
    void* data = nullptr;
    check(ht_allocate(kCpu, bytes, &data));
    ASSERT_NE(data, nullptr);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(data) % 64, 0);
    std::memset(data, 1, bytes);
    EXPECT_EQ(ht_free(kCpu, data), HT_OK);
  }
  EXPECT_EQ(ht_free(kCpu, nullptr), HT_OK);
}

TEST(Memory, ImpossibleRequestsGiveAStatus) {
  void* data = nullptr;
  EXPECT_TRUE(failed_with(HT_OUT_OF_MEMORY, ht_allocate(kCpu, size_t{1} << 60, &data),
                          {"ht_allocate", "1152921504606846976 bytes"}));
  EXPECT_TRUE(refused(ht_allocate({77, 0}, 8, &data), {"device.type is 77"}));
  EXPECT_TRUE(refused(ht_allocate(kCpu, 8, nullptr), {"data is null"}));
  EXPECT_EQ(data, nullptr);
}

}  // namespace
}  // namespace ht::test

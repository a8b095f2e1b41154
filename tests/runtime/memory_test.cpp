#include <cstring>

#include "tests/support/status.hpp"

// Lets a test ask for more memory than exists. A sanitizer calls these before it is set up, so they
// must not be instrumented.
#define HT_SANITIZER_OPTIONS(name)                                                             \
  extern "C" [[gnu::visibility("default"), gnu::no_sanitize("address", "thread")]] const char* \
  name() {                                                                                     \
    return "allocator_may_return_null=1";                                                      \
  }
HT_SANITIZER_OPTIONS(__asan_default_options)
HT_SANITIZER_OPTIONS(__tsan_default_options)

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

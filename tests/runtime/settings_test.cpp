#include <sched.h>

#include <cstddef>
#include <cstdlib>
#include <optional>
#include <string>

#include "tests/support/backend.hpp"

namespace ht::test {
namespace {

// Sets an environment variable, or with null unsets it, until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    set(value);
  }
  ~ScopedVariable() { set(old_ ? old_->c_str() : nullptr); }

  void set(const char* value) const {
    value != nullptr ? setenv(name_, value, 1) : unsetenv(name_);
  }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

ht_stream_desc settings_of(const ht_stream* stream) {
  auto desc = sized<ht_stream_desc>({});
  check(ht_stream_describe(stream, &desc));
  return desc;
}

ht_status try_create(ht_stream_desc desc) {
  desc = sized(desc);
  ht_stream* stream = nullptr;
  const ht_status status = ht_stream_create(&desc, &stream);
  EXPECT_EQ(stream != nullptr, status == HT_OK);
  check(ht_stream_destroy(stream));
  return status;
}

class Settings : public testing::Test {
 protected:
  const ScopedVariable isa{"HALOTILE_CPU_ISA", nullptr};
  const ScopedVariable seed{"HALOTILE_SHUFFLE_SEED", nullptr};
};

TEST_F(Settings, DefaultsAreTheCpuWithItsBestIsaAndNoShuffle) {
  ht_stream* stream = nullptr;
  check(ht_stream_create(nullptr, &stream));
  const ht_stream_desc desc = settings_of(stream);
  check(ht_stream_destroy(stream));
  EXPECT_EQ(desc.device.type, HT_DEVICE_CPU);
  EXPECT_EQ(desc.shuffle_seed, 0);
  for (const ht_cpu_isa other : {HT_ISA_PORTABLE, HT_ISA_AVX2, HT_ISA_AVX512, HT_ISA_AVX512_BF16})
    EXPECT_EQ(try_create({.isa = other}), other <= desc.isa ? HT_OK : HT_UNSUPPORTED);
}

TEST_F(Settings, DefaultThreadCountFollowsTheCallersAffinity) {
  cpu_set_t allowed, one;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  EXPECT_EQ(settings_of(Stream()).threads, CPU_COUNT(&allowed));
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
  EXPECT_EQ(settings_of(Stream()).threads, 1);
  ASSERT_EQ(sched_setaffinity(0, sizeof allowed, &allowed), 0);
}

TEST_F(Settings, EnvironmentGivesDefaults) {
  seed.set("18446744073709551615");
  EXPECT_EQ(settings_of(Stream()).shuffle_seed, UINT64_MAX);
  for (const Backend& backend : backends()) {
    if (backend.device.type != HT_DEVICE_CPU || try_create({.isa = backend.isa}) != HT_OK) continue;
    isa.set(backend.name);
    EXPECT_EQ(settings_of(Stream()).isa, backend.isa);
  }
}

TEST_F(Settings, EmptyVariablesCountAsUnset) {
  const ht_stream_desc unset = settings_of(Stream());
  isa.set("");
  seed.set("");
  EXPECT_EQ(settings_of(Stream()).isa, unset.isa);
  EXPECT_EQ(settings_of(Stream()).shuffle_seed, 0);
}

TEST_F(Settings, DescOverridesTheEnvironment) {
  isa.set("avx512");
  seed.set("5");
  const ht_stream_desc desc =
      settings_of(Stream({.threads = 7, .isa = HT_ISA_PORTABLE, .shuffle_seed = 9}));
  EXPECT_EQ(desc.threads, 7);
  EXPECT_EQ(desc.isa, HT_ISA_PORTABLE);
  EXPECT_EQ(desc.shuffle_seed, 9);
}

TEST_F(Settings, BadVariablesAreRefusedByName) {
  for (const char* value : {"soon", "12x", "-3", "18446744073709551616"}) {
    seed.set(value);
    EXPECT_TRUE(refused(try_create({}), {"HALOTILE_SHUFFLE_SEED", value}));
  }
  seed.set(nullptr);
  isa.set("sse9");
  EXPECT_TRUE(refused(try_create({}), {"HALOTILE_CPU_ISA", "sse9", "avx2"}));
}

TEST_F(Settings, BadFieldsAreRefusedByName) {
  EXPECT_TRUE(refused(try_create({.threads = -1}), {"ht_stream_create", "threads is -1"}));
  EXPECT_TRUE(refused(try_create({.threads = 1025}), {"threads is 1025", "1024"}));
  EXPECT_TRUE(refused(try_create({.isa = 9}), {"isa is 9"}));
  EXPECT_TRUE(refused(try_create({.device = {77, 0}}), {"device.type is 77"}));
  const ht_stream_desc absent{.device = {HT_DEVICE_CUDA, 99}};
  if (int32_t gpus = 0; ht_gpu_count(&gpus) == HT_OK)
    EXPECT_TRUE(refused(try_create(absent), {"cuda:99"}));
  else
    EXPECT_TRUE(failed_with(HT_UNSUPPORTED, try_create(absent), {"ht_stream_create"}));
}

TEST_F(Settings, DescribeWritesNoFurtherThanAnOlderStruct) {
  ht_stream_desc desc{.struct_size = offsetof(ht_stream_desc, isa), .isa = -1, .shuffle_seed = 77};
  check(ht_stream_describe(Stream({.threads = 3}), &desc));
  EXPECT_EQ(desc.struct_size, offsetof(ht_stream_desc, isa));
  EXPECT_EQ(desc.threads, 3);
  EXPECT_EQ(desc.isa, -1);
  EXPECT_EQ(desc.shuffle_seed, 77);
}

}  // namespace
}  // namespace ht::test

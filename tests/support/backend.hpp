// The kinds of device that every kernel test runs on.
#pragma once

#include <ostream>
#include <vector>

#include "tests/support/stream.hpp"

namespace ht::test {

struct Backend {
  const char* name;
  ht_device device;
  ht_cpu_isa isa;
  const char* kernel;  // which takes all that it can

  bool is_gpu() const { return device.type == HT_DEVICE_CUDA; }
  Stream stream(int threads) const {
    Stream made({.device = device, .threads = threads, .isa = isa});
    if (kernel != nullptr) check(ht_stream_prefer(made, nullptr, kernel));
    return made;
  }
};

inline constexpr Backend kCuda{"cuda", {HT_DEVICE_CUDA, 0}};
inline constexpr Backend kHopper{"cuda_sm90", kCuda.device, HT_ISA_BEST, "sm90"};
std::vector<Backend> backends(bool with_hopper = false);
ht_gpu_info describe_gpu();
std::ostream& operator<<(std::ostream& out, const Backend& backend);

// With $HALOTILE_TEST_BRIEF set, for the simulator and compute-sanitizer, property tests try fewer
// seeds and the longest tests are skipped.
bool is_brief();
#define HT_SKIP_IF_BRIEF() \
  if (ht::test::is_brief()) GTEST_SKIP() << "too long for a brief run"

// Skips, with the library's reason, where this machine lacks the backend.
class BackendTest : public testing::TestWithParam<Backend> {
 protected:
  BackendTest();
  ~BackendTest() override;
  void SetUp() override;
  const Backend& backend() const { return GetParam(); }

  Stream stream;

 private:
  std::string lack_;
};

}  // namespace ht::test

// Each runs the TEST_Ps of a fixture derived from BackendTest, once on each of some backends.
#define HT_ON(Suite, values) \
  INSTANTIATE_TEST_SUITE_P(, Suite, values, testing::PrintToStringParamName())
#define HT_ON_EACH_BACKEND(Suite) HT_ON(Suite, testing::ValuesIn(ht::test::backends()))
// Left to itself, Hopper would give most small cases to the sm_80 kernels.
#define HT_ON_EACH_BACKEND_AND_HOPPER(Suite) \
  HT_ON(Suite, testing::ValuesIn(ht::test::backends(true)))
#define HT_ON_A_GPU(Suite) HT_ON(Suite, testing::Values(ht::test::kCuda))
#define HT_ON_HOPPER(Suite) HT_ON(Suite, testing::Values(ht::test::kHopper))

// For suites with no fixture of their own.
#define HT_BACKEND_SUITE(Suite)        \
  typedef ht::test::BackendTest Suite; \
  HT_ON_EACH_BACKEND(Suite)
#define HT_GPU_SUITE(Suite)            \
  typedef ht::test::BackendTest Suite; \
  HT_ON_A_GPU(Suite)

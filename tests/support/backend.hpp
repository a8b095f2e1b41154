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

  bool is_gpu() const { return device.type == HT_DEVICE_CUDA; }
  Stream stream(int threads) const {
    return Stream({.device = device, .threads = threads, .isa = isa});
  }
};

inline constexpr Backend kCuda{"cuda", {HT_DEVICE_CUDA, 0}};
std::vector<Backend> backends();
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

// Runs the TEST_Ps of a fixture derived from BackendTest once on each backend.
#define HT_ON_EACH_BACKEND(Suite)                                            \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(ht::test::backends()), \
                           testing::PrintToStringParamName())

// The same, for a suite with no fixture of its own.
#define HT_BACKEND_SUITE(Suite)        \
  typedef ht::test::BackendTest Suite; \
  HT_ON_EACH_BACKEND(Suite)

// For what only a GPU does.
#define HT_GPU_SUITE(Suite)                                           \
  typedef ht::test::BackendTest Suite;                                \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(ht::test::kCuda), \
                           testing::PrintToStringParamName())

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

  Stream stream(int threads) const {
    return Stream({.device = device, .threads = threads, .isa = isa});
  }
};

std::vector<Backend> backends();
std::ostream& operator<<(std::ostream& out, const Backend& backend);

// Skips, with the library's reason, where this machine lacks the backend.
class BackendTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;
  const Backend& backend() const { return GetParam(); }

  Stream stream;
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

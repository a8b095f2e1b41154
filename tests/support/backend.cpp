#include "tests/support/backend.hpp"

namespace ht::test {

std::vector<Backend> backends() {
  return {{"portable", {HT_DEVICE_CPU, 0}, HT_ISA_PORTABLE},
          {"avx2", {HT_DEVICE_CPU, 0}, HT_ISA_AVX2},
          {"avx512", {HT_DEVICE_CPU, 0}, HT_ISA_AVX512}};
}

std::ostream& operator<<(std::ostream& out, const Backend& backend) { return out << backend.name; }

void BackendTest::SetUp() {
  const auto desc = sized<ht_stream_desc>({.device = backend().device, .isa = backend().isa});
  ht_stream* probe = nullptr;
  if (ht_stream_create(&desc, &probe) == HT_UNSUPPORTED) GTEST_SKIP() << ht_last_error();
  check(ht_stream_destroy(probe));
  stream = backend().stream(2);
}

}  // namespace ht::test

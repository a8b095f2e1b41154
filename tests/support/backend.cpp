#include "tests/support/backend.hpp"

#include <cstdlib>

#include "tests/support/buffer.hpp"

namespace ht::test {

std::vector<Backend> backends(bool with_hopper) {
  std::vector<Backend> all{{"portable", {HT_DEVICE_CPU, 0}, HT_ISA_PORTABLE},
                           {"avx2", {HT_DEVICE_CPU, 0}, HT_ISA_AVX2},
                           {"avx512", {HT_DEVICE_CPU, 0}, HT_ISA_AVX512},
                           {"avx512bf16", {HT_DEVICE_CPU, 0}, HT_ISA_AVX512_BF16},
                           kCuda};
  if (with_hopper) all.push_back(kHopper);
  return all;
}

ht_gpu_info describe_gpu() {
  auto info = sized<ht_gpu_info>({});
  check(ht_gpu_describe(kCuda.device.index, &info));
  return info;
}

bool is_brief() { return std::getenv("HALOTILE_TEST_BRIEF") != nullptr; }

std::ostream& operator<<(std::ostream& out, const Backend& backend) { return out << backend.name; }

BackendTest::BackendTest() {
  const auto desc = sized<ht_stream_desc>({.device = backend().device, .isa = backend().isa});
  ht_stream* probe = nullptr;
  if (ht_stream_create(&desc, &probe) == HT_UNSUPPORTED) {
    lack_ = ht_last_error();
    return;
  }
  check(ht_stream_destroy(probe));
  stream = backend().stream(2);
  test_device = backend().device;
}

BackendTest::~BackendTest() { test_device = {HT_DEVICE_CPU, 0}; }

void BackendTest::SetUp() {
  // Under the simulator, a GPU is never rightly missing.
  ASSERT_TRUE(lack_.empty() || !is_simulated(backend().device)) << lack_;
  if (!lack_.empty()) GTEST_SKIP() << lack_;
  if (backend().kernel != nullptr && describe_gpu().compute_capability != 90)
    GTEST_SKIP() << "this GPU is not Hopper";
}

}  // namespace ht::test

#include <atomic>
#include <bit>
#include <thread>

#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

// y = x + x, and then z = y * silu(x).
struct TwoSteps {
  explicit TwoSteps(int64_t count) : size(count) {
    for (uintptr_t slot = 0; slot < 3; ++slot)
      tensors[slot] = {std::bit_cast<void*>(slot), test_device, 1, HT_FLOAT32, &size};
  }

  ht_status run(const Tensor& x, const Tensor& y, const Tensor& z, ht_stream* stream) const {
    void* const addresses[] = {x.view().data, y.view().data, z.view().data};
    size_t bytes = 1;
    const ht_status status = ht_sequence_workspace(&sequence, addresses, stream, &bytes);
    EXPECT_TRUE(status != HT_OK || bytes == 0);
    return ht_sequence_run(&sequence, addresses, {}, stream);
  }

  int64_t size;
  ht_tensor tensors[3];
  const ht_tensor* add[3] = {tensors, tensors, tensors + 1};
  ht_glu_forward_args glu{sizeof glu, HT_ACTIVATION_SILU, tensors + 1, tensors, tensors + 2};
  ht_step steps[2] = {{"add", add}, {"glu_forward", &glu}};
  ht_sequence sequence{sizeof sequence, 2, steps, 3};
};

Tensor filled(int64_t size, double value) {
  return Tensor(Array({size}, value).rounded(HT_FLOAT32));
}

HT_BACKEND_SUITE(Sequence);

TEST_P(Sequence, RunsItsStepsInOrderOnAnyAddresses) {
  const TwoSteps program(100);
  for (const double value : {20, 30}) {
    const Tensor x = filled(100, value), y(HT_FLOAT32, {100}), z(HT_FLOAT32, {100});
    stream.finish(program.run(x, y, z, stream));
    EXPECT_TRUE(is_all(z.read(), 2 * value * value, 1e-3));
  }
}

TEST_P(Sequence, AWrongStepIsNamedAndNoneIsQueued) {
  const Tensor x = filled(8, 1), y(HT_FLOAT32, {8});
  TwoSteps program(8);
  EXPECT_TRUE(refused(program.run(x, y, x, stream), {"step 1, glu_forward", "y overlaps gate"}));
  program.sequence.address_count = 2;
  EXPECT_TRUE(refused(program.run(x, y, x, stream), {"y's data is 2", "address_count, 2"}));
  program.steps[1].op = "gul";
  EXPECT_TRUE(refused(program.run(x, y, x, stream), {"step 1, gul", "no such op"}));
  stream.sync();
  EXPECT_TRUE(y.is_untouched());
}

std::atomic<int> loans{0};

void lend_threads(void (*task)(void*), void* data, unsigned threads, unsigned) {
  ++loans;
  std::vector<std::jthread> lent;
  lent.reserve(threads);
  for (unsigned i = 0; i < threads; ++i) lent.emplace_back(task, data);
}

TEST(ImmediateStream, WorksBeforeItReturnsOnTheHostsThreads) {
  constexpr int64_t kSize = 100000;
  const Stream held_back({.shuffle_seed = 1}),
      immediate({.threads = 3, .shuffle_seed = 1, .immediate = 1, .run_in_parallel = lend_threads});
  const Tensor x = filled(kSize, 0), y(HT_FLOAT32, {kSize}), z(HT_FLOAT32, {kSize});
  check(ht_fill(20, x, held_back));
  check(ht_stream_wait(immediate, Event(held_back)));
  check(TwoSteps(kSize).run(x, y, z, immediate));
  EXPECT_TRUE(is_all(z.read(), 800, 1e-3));
  EXPECT_TRUE(Event(immediate).done());
  EXPECT_EQ(loans, 2);
}

}  // namespace
}  // namespace ht::test

// What one process can show on GPUs. tests/ranks runs the other suites on them, a process a rank.
#include <algorithm>
#include <cmath>
#include <span>

#include "tests/comm/ranks.hpp"
#include "tests/support/backend.hpp"
#include "tests/support/compare.hpp"
#include "tests/support/tensor.hpp"

namespace ht::test {
namespace {

HT_GPU_SUITE(GpuGroup);

TEST_P(GpuGroup, OfOneHandsEachTensorOn) {
  const std::string name = unique_name();
  const Rank alone({.size = 1, .name = name.c_str()});
  const Array values = Random(1).normal({100}, HT_BFLOAT16);
  const Tensor x(values), gathered = Tensor::like(values), scattered = Tensor::like(values),
                          y = Tensor::like(values);
  check(ht_all_gather(alone, x, gathered, nullptr, stream));
  check(ht_reduce_scatter(alone, gathered, scattered, nullptr, HT_REDUCE_SUM, stream));
  check(ht_all_to_all(alone, scattered, nullptr, y, nullptr, stream));
  check(ht_all_reduce(alone, y, HT_REDUCE_SUM, stream));
  check(ht_broadcast(alone, y, 0, stream));
  stream.finish(ht_barrier(alone, stream));
  EXPECT_TRUE(has_same_bits(y.read(), values));
}

// More parameters than one launch takes.
TEST_P(GpuGroup, ShardsAddMicrobatchesAndGiveTheNorm) {
  const std::string name = unique_name();
  const Rank alone({.size = 1, .name = name.c_str()});
  std::vector<ht_parameter_desc> parameters;
  parameters.reserve(1400);
  for (int i = 0; i < 1400; ++i)
    parameters.push_back(
        {i % 700 == 1 ? 9001 : 1 + i % 7, HT_BFLOAT16, i / 700, i % 5 == 4 ? 1 : 0});
  const auto desc = sized(ht_shards_desc{.parameter_count = 1400, .parameters = parameters.data()});
  ht_shards* shards = nullptr;
  check(ht_shards_create(alone, &desc, stream, &shards));
  const std::unique_ptr<ht_shards, decltype(&ht_shards_destroy)> owned(shards, ht_shards_destroy);

  const Stream on_the_cpu({.device = {HT_DEVICE_CPU, 0}});
  EXPECT_TRUE(refused(ht_shards_zero_gradients(shards, on_the_cpu), {"on the CPU", "on GPU 0"}));

  double squares = 0;
  for (const int unit : {1, 0, 1, 0}) {  // two microbatches
    check(ht_shards_begin_gradients(shards, unit, stream));
    for (int i = 700 * unit; i < 700 * (unit + 1); i += 3) {
      if (parameters[i].frozen != 0) continue;
      ht_tensor gradient{nullptr, backend().device, 1, HT_FLOAT32, &parameters[i].elements};
      check(ht_shards_whole(shards, i, HT_SHARD_GRADIENT, &gradient.data));
      check(ht_fill(static_cast<float>(i), &gradient, stream));
      squares += 2.0 * i * i * static_cast<double>(parameters[i].elements);
    }
    check(ht_shards_reduce_gradients(shards, unit, 1, stream));
  }
  const Tensor norm(HT_FLOAT32, {1}), scale(Array({1}, 0.5).rounded(HT_FLOAT32));
  stream.finish(ht_shards_gradient_norm(shards, scale, norm, stream));
  EXPECT_TRUE(is_close(norm.read(), Array({1}, 0.5 * std::sqrt(squares))));
}

TEST_P(GpuGroup, AdamWUpdatesStateThatIsOffloaded) {
  const int64_t length = 1001;
  const ht_device pinned{HT_DEVICE_CUDA_HOST, backend().device.index};
  void* memory = nullptr;
  check(ht_allocate(pinned, 3 * length * sizeof(float), &memory));
  const std::span state(static_cast<float*>(memory), 3 * length);
  std::ranges::fill(state, 0);
  const auto on_host = [&](int index) {
    return ht_tensor{&state[index * length], pinned, 1, HT_FLOAT32, &length};
  };
  const Tensor gradient(Array({length}, 2.0).rounded(HT_FLOAT32)), half(HT_BFLOAT16, {length}),
      rate(Array({1}, 0.25).rounded(HT_FLOAT32)), step(Array({1}, 1.0).rounded(HT_INT64));
  const ht_adamw_tensors tensors{on_host(0), gradient.view(), on_host(1), on_host(2),
                                 {},         half.view()};
  const auto args = sized(ht_adamw_args{
      .count = 1, .tensors = &tensors, .rate = rate, .step = step, .beta1 = 0.5, .beta2 = 0.75});
  stream.finish(ht_adamw_step(&args, stream));
  for (int64_t i = 0; i < 3 * length; ++i) ASSERT_FLOAT_EQ(state[i], i < length ? -0.25F : 1.0F);
  EXPECT_TRUE(is_all(half.read(), -0.25));
  check(ht_free(pinned, memory));
}

TEST_P(GpuGroup, ThatWasMadeWithoutAGpuRefusesOne) {
  run_ranks({.size = 2}, [&](Rank& rank) {
    EXPECT_TRUE(refused(ht_barrier(rank, stream), {"on cuda:0", "made for the CPU alone"}));
  });
}

class TwoGpus : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    int32_t gpus = 0;
    if (!IsSkipped() && ht_gpu_count(&gpus) == HT_OK && gpus < 2)
      GTEST_SKIP() << "it needs two GPUs";
  }
};
HT_ON_A_GPU(TwoGpus);

TEST_P(TwoGpus, SumAndThenPoisonAMismatch) {
  const std::string name = unique_name();
  std::barrier<> hosts(2);
  run_threads(2, [&](int index) {
    const ht_device gpu{HT_DEVICE_CUDA, index};
    const GroupHandle group = join({.rank = index, .size = 2, .name = name.c_str(), .device = gpu});
    const Stream own({.device = gpu});
    float values[] = {1, 2, 3, 4};
    const int64_t length = 4;
    const ht_tensor on_host{values, {HT_DEVICE_CPU, 0}, 1, HT_FLOAT32, &length};
    ht_tensor tensor{nullptr, gpu, 1, HT_FLOAT32, &length};
    check(ht_allocate(gpu, sizeof values, &tensor.data));
    check(ht_copy(&on_host, &tensor, own));

    check(ht_graph_begin(own));
    EXPECT_TRUE(refused(ht_barrier(group.get(), own), {"recording a graph"}));
    ht_graph* graph = nullptr;
    check(ht_graph_end(own, &graph));
    check(ht_graph_destroy(graph));

    check(ht_all_reduce(group.get(), &tensor, HT_REDUCE_SUM, own));
    own.finish(ht_copy(&tensor, &on_host, own));
    EXPECT_EQ(values[3], 8);
    hosts.arrive_and_wait();

    // NCCL has nothing against this one.
    check(ht_all_reduce(group.get(), &tensor, index == 0 ? HT_REDUCE_SUM : HT_REDUCE_MAX, own));
    check(ht_copy(&tensor, &on_host, own));
    EXPECT_TRUE(failed_with(HT_RANK_MISMATCH, ht_stream_sync(own), {"(sum)", "(max)", "on a GPU"}));
    for (const float value : values) EXPECT_TRUE(std::isnan(value));
    check(ht_free(gpu, tensor.data));
  });
}

}  // namespace
}  // namespace ht::test

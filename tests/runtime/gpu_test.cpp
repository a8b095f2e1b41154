// What only a GPU's streams do.
#include "tests/support/backend.hpp"
#include "tests/support/buffer.hpp"
#include "tests/support/compare.hpp"
#include "tests/support/tensor.hpp"

namespace ht::test {
namespace {

constexpr ht_device kCpu{HT_DEVICE_CPU, 0};
const Shape kShape{1000};

Tensor filled(double value) { return Tensor(Array(kShape, value).rounded(HT_FLOAT32)); }

Tensor filled_on(ht_device device, double value) {
  const ht_device usual = std::exchange(test_device, device);
  Tensor tensor = filled(value);
  test_device = usual;
  return tensor;
}

HT_GPU_SUITE(Gpu);

TEST_P(Gpu, IsDescribedUpToTheStructsSize) {
  int32_t count = 0;
  check(ht_gpu_count(&count));
  ht_gpu_info info{.struct_size = offsetof(ht_gpu_info, multiprocessors), .multiprocessors = -1};
  check(ht_gpu_describe(count - 1, &info));
  EXPECT_GE(info.compute_capability, 80);
  EXPECT_STRNE(info.name, "");
  EXPECT_EQ(info.multiprocessors, -1);
  EXPECT_TRUE(refused(ht_gpu_describe(count, &info), {"cuda:", "numbered from 0 to"}));
}

TEST_P(Gpu, EventsOrderStreamsOfEitherKind) {
  const Stream second = backend().stream(0), on_cpu;
  const Tensor x = filled(1), pinned = filled_on({HT_DEVICE_CUDA_HOST, 0}, 0),
               y = filled_on(kCpu, 0);
  check(ht_add(x, x, x, stream));
  check(ht_stream_wait(second, Event(stream)));
  check(ht_copy(x, pinned, second));
  check(ht_stream_wait(on_cpu, Event(second)));
  on_cpu.finish(ht_add(pinned, pinned, y, on_cpu));
  EXPECT_TRUE(is_all(y.read(), 4));
  EXPECT_TRUE(
      failed_with(HT_UNSUPPORTED, ht_stream_wait(stream, Event(on_cpu)), {"ht_event_sync"}));
}

TEST_P(Gpu, AWrappedStreamSharesItsOrder) {
  auto desc = sized(ht_stream_desc{});
  check(ht_stream_describe(stream, &desc));
  const Tensor x = filled(1);
  {
    const Stream wrapper(desc);
    check(ht_fill(3, x, stream));
    check(ht_add(x, x, x, wrapper));
  }
  stream.finish(ht_add(x, x, x, stream));
  EXPECT_TRUE(is_all(x.read(), 12));
  desc.device = kCpu;
  ht_stream* made = nullptr;
  EXPECT_TRUE(refused(ht_stream_create(&desc, &made), {"cuda_stream is set", "CPU"}));
}

TEST_P(Gpu, AGraphRunsOnlyWhenLaunched) {
  const Tensor x = filled(1);
  ht_graph* graph = nullptr;
  check(ht_graph_begin(stream));
  check(ht_range_push("doubling", stream));
  check(ht_add(x, x, x, stream));
  check(ht_range_pop(stream));
  stream.finish(ht_graph_end(stream, &graph));
  EXPECT_TRUE(is_all(x.read(), 1));
  for (int i = 0; i < 3; ++i) check(ht_graph_launch(graph, stream));
  EXPECT_TRUE(refused(ht_graph_launch(graph, backend().stream(0)), {"another stream"}));
  stream.finish(ht_graph_destroy(graph));
  EXPECT_TRUE(is_all(x.read(), 8));
}

TEST_P(Gpu, MisuseOfAGraphIsRefusedAndSpoilsNothing) {
  const Stream other = backend().stream(0);
  const Tensor x = filled(1);
  ht_graph* graph = nullptr;
  EXPECT_TRUE(refused(ht_graph_end(stream, &graph), {"call ht_graph_begin first"}));
  EXPECT_TRUE(failed_with(HT_UNSUPPORTED, ht_graph_begin(Stream()), {"only a GPU"}));
  check(ht_graph_begin(stream));
  EXPECT_TRUE(refused(ht_graph_begin(stream), {"already recording"}));
  EXPECT_TRUE(refused(ht_stream_sync(stream), {"call ht_graph_end first"}));
  EXPECT_TRUE(refused(ht_stream_wait(stream, Event(other)), {"wait before ht_graph_begin"}));
  check(ht_fill(5, x, stream));
  check(ht_graph_end(stream, &graph));
  stream.finish(ht_graph_launch(graph, stream));
  check(ht_graph_destroy(graph));
  EXPECT_TRUE(is_all(x.read(), 5));
}

TEST_P(Gpu, RefusesHostMemoryExceptInAPlainCopy) {
  const Tensor x = filled(1), host = filled_on(kCpu, 2);
  EXPECT_TRUE(refused(ht_add(x, host, x, stream), {"b is on", "cuda:0"}));
  EXPECT_TRUE(refused(ht_copy(host, Tensor(HT_FLOAT16, kShape), stream), {"fp16", "fp32"}));
  EXPECT_TRUE(refused(ht_copy(host, Tensor(HT_FLOAT32, kShape, Layout::gaps), stream), {"dense"}));
  EXPECT_TRUE(refused(ht_fill(0, x, Stream()), {"y is on cuda:0"}));
  stream.finish(ht_copy(host, x, stream));
  EXPECT_TRUE(is_all(x.read(), 2));
}

TEST_P(Gpu, RunningOutOfMemorySpoilsNothing) {
  void* data = nullptr;
  EXPECT_TRUE(failed_with(HT_OUT_OF_MEMORY, ht_allocate(backend().device, size_t{1} << 42, &data),
                          {"4398046511104 bytes on cuda:0"}));
  const Tensor x = filled(1);
  stream.finish(ht_add(x, x, x, stream));
  EXPECT_TRUE(is_all(x.read(), 2));
}

TEST_P(Gpu, ASecondOneWorksBesideTheFirst) {
  int32_t count = 0;
  check(ht_gpu_count(&count));
  if (count < 2) GTEST_SKIP() << "there is only one GPU";
  const ht_device second{HT_DEVICE_CUDA, 1};
  const Stream there({.device = second});
  const Tensor x = filled(1), y = filled_on(second, 2);
  EXPECT_TRUE(refused(ht_add(x, y, y, there), {"a is on cuda:0", "cuda:1"}));
  check(ht_add(y, y, y, there));
  check(ht_stream_wait(stream, Event(there)));
  stream.finish(ht_add(x, x, x, stream));
  EXPECT_TRUE(is_all(x.read(), 2));
  EXPECT_TRUE(is_all(y.read(), 4));
}

}  // namespace
}  // namespace ht::test

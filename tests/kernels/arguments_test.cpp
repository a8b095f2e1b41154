// The rules that halotile.h and tensor.h give for every call.
#include <cstddef>

#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

class Arguments : public BackendTest {
 protected:
  void TearDown() override {
    stream.sync();
    EXPECT_TRUE(y.is_untouched()) << "a refused call queued work";
  }

  // Copies to y from an x whose view has been changed.
  ht_status copy_from(const std::function<void(ht_tensor&)>& change) {
    ht_tensor view = x.view();
    change(view);
    return ht_copy(&view, y, stream);
  }

  ht_gemm_args gemm_into(const Tensor& c) const {
    return sized<ht_gemm_args>({.a = x, .b = x, .c = c});
  }

  const Array values = Array({2, 2}, {1, 2, 3, 4}).rounded(HT_FLOAT32);
  const Array squared{{2, 2}, {7, 10, 15, 22}};
  const Tensor x{values};
  const Tensor y{HT_FLOAT32, {2, 2}};
};
HT_ON_EACH_BACKEND(Arguments);

TEST_P(Arguments, NullPointersAreRefused) {
  const ht_gemm_args args = gemm_into(y);
  size_t bytes = 0;
  EXPECT_TRUE(refused(ht_copy(nullptr, y, stream), {"ht_copy", "x is null"}));
  EXPECT_TRUE(refused(ht_copy(x, nullptr, stream), {"y is null"}));
  EXPECT_TRUE(refused(ht_copy(x, y, nullptr), {"stream is null"}));
  EXPECT_TRUE(refused(ht_gemm(nullptr, {}, stream), {"ht_gemm", "args is null"}));
  EXPECT_TRUE(refused(ht_gemm(&args, {}, nullptr), {"stream is null"}));
  EXPECT_TRUE(refused(ht_gemm_workspace(&args, nullptr, &bytes), {"stream is null"}));
  EXPECT_TRUE(refused(ht_gemm_workspace(&args, stream, nullptr), {"bytes is null"}));
  EXPECT_TRUE(
      refused(copy_from([](ht_tensor& t) { t.data = nullptr; }), {"x is [2,2]", "data is null"}));
  EXPECT_TRUE(
      refused(copy_from([](ht_tensor& t) { t.shape = nullptr; }), {"x has", "shape is null"}));
}

TEST_P(Arguments, MalformedTensorsAreRefused) {
  static constexpr int64_t kNegative[] = {2, -2};
  static constexpr int64_t kOverflowing[] = {INT64_MAX, INT64_MIN};
  static constexpr int64_t kEndless[] = {int64_t{1} << 32, int64_t{1} << 32};
  EXPECT_TRUE(refused(copy_from([](ht_tensor& t) { t.rank = 7; }), {"x has 7 dimensions", "6"}));
  EXPECT_TRUE(refused(copy_from([](ht_tensor& t) { t.rank = -1; }), {"x has -1 dimensions"}));
  EXPECT_TRUE(refused(copy_from([](ht_tensor& t) { t.shape = kNegative; }), {"x is [2,-2]"}));
  EXPECT_TRUE(refused(copy_from([](ht_tensor& t) { t.shape = kEndless; }), {"x is", "2^48"}));
  EXPECT_TRUE(refused(copy_from([](ht_tensor& t) { t.strides = kOverflowing; }), {"x is", "2^48"}));
  EXPECT_TRUE(
      refused(copy_from([](ht_tensor& t) { t.byte_offset = 2; }), {"x is fp32", "4 bytes"}));
  EXPECT_TRUE(failed_with(HT_UNSUPPORTED, copy_from([](ht_tensor& t) { t.dtype = 0x14005; }),
                          {"x has dtype code 81925"}));
}

TEST_P(Arguments, TensorOnAnotherDeviceIsRefused) {
  EXPECT_TRUE(refused(copy_from([](ht_tensor& t) {
                        t.device = {HT_DEVICE_CUDA, 9};
                      }),
                      {"x is on cuda:9", "the stream is on"}));
  EXPECT_TRUE(refused(copy_from([](ht_tensor& t) { t.device = {}; }), {"x is on device type 0"}));
}

TEST_P(Arguments, OutputThatOverlapsItselfOrAnInputIsRefused) {
  static constexpr int64_t kRepeating[] = {0, 1};
  static constexpr int64_t kSliding[] = {1, 1};
  for (const int64_t* strides : {kRepeating, kSliding}) {
    ht_tensor view = y.view();
    view.strides = strides;
    EXPECT_TRUE(refused(ht_copy(x, &view, stream), {"output y", "share memory"}));
  }
  const Tensor line(HT_FLOAT32, {8});
  EXPECT_TRUE(
      refused(ht_copy(line.sliced(0, 0, 5), line.sliced(0, 3, 5), stream), {"y overlaps x"}));
}

TEST_P(Arguments, NeighbouringAndInterleavedViewsDoNotOverlap) {
  for (const int dim : {0, 1}) {
    const Tensor both(values);
    stream.finish(ht_copy(both.sliced(dim, 0, 1), both.sliced(dim, 1, 1), stream));
    EXPECT_TRUE(has_same_bits(both.read(), values.sliced(dim, 0, 1).broadcast_to({2, 2})));
  }
}

TEST_P(Arguments, StridesMayBeNullZeroOrMeaningless) {
  const auto copied = [&](const Shape& shape, const int64_t* strides) {
    ht_tensor view = x.view();
    view.shape = shape.data();
    view.strides = strides;
    const Tensor copy(HT_FLOAT32, shape);
    stream.finish(ht_copy(&view, copy, stream));
    return copy.read().values;
  };
  EXPECT_EQ(copied({2, 2}, nullptr), values.values);
  EXPECT_EQ(copied({2, 2}, Shape{2, 0}.data()), (std::vector<double>{1, 1, 3, 3}));
  EXPECT_EQ(copied({1, 4}, Shape{INT64_MIN, 1}.data()), values.values);
}

TEST_P(Arguments, EmptyTensorNeedsNoData) {
  const Tensor empty(HT_FLOAT32, {0, 3});
  ht_tensor view = empty.view();
  view.data = nullptr;
  EXPECT_EQ(ht_silu_forward(&view, &view, stream), HT_OK);
}

TEST_P(Arguments, WorkspaceQueryIgnoresDataPointers) {
  ht_gemm_args args = gemm_into(y);
  size_t with_data = 0, without = 0;
  check(ht_gemm_workspace(&args, stream, &with_data));
  ht_tensor hollow = x.view();
  hollow.data = nullptr;
  args.a = args.b = args.c = &hollow;
  check(ht_gemm_workspace(&args, stream, &without));
  EXPECT_EQ(without, with_data);
}

TEST_P(Arguments, WorkspaceThatIsShortNullOrOverlappingIsRefused) {
  ht_gemm_args args = gemm_into(y);
  size_t bytes = 0;
  check(ht_gemm_workspace(&args, stream, &bytes));
  const Buffer scratch(static_cast<int64_t>(bytes), 0);
  const std::string needs = "needs " + std::to_string(bytes);
  EXPECT_TRUE(refused(ht_gemm(&args, {scratch.data(), bytes - 1}, stream),
                      {"workspace has " + std::to_string(bytes - 1), needs}));
  EXPECT_TRUE(refused(ht_gemm(&args, {nullptr, bytes}, stream), {"workspace has 0", needs}));
  ht_tensor inside = x.view();
  inside.data = scratch.data() + 64;
  args.b = &inside;
  EXPECT_TRUE(
      refused(ht_gemm(&args, {scratch.data(), bytes}, stream), {"b overlaps the workspace"}));
  stream.sync();
  EXPECT_TRUE(scratch.is_poisoned(0, scratch.bytes()));
}

TEST_P(Arguments, StructSizeMustBeSet) {
  ht_gemm_args args = gemm_into(y);
  for (const uint32_t size : {0U, 7U, 0xFFFFFFFCU}) {
    args.struct_size = size;
    EXPECT_TRUE(refused(ht_gemm(&args, {}, stream), {"args->struct_size is " + std::to_string(size),
                                                     std::to_string(sizeof args)}));
  }
  const ht_timestep_embedding_desc unsized{};
  EXPECT_TRUE(refused(ht_timestep_embedding(&unsized, Tensor(HT_FLOAT32, {2}), y, stream),
                      {"desc->struct_size is 0"}));
}

TEST_P(Arguments, FieldsPastAnOlderStructAreReadAsZero) {
  const Tensor sequences(Array({1}).rounded(HT_INT64));
  const auto draw = [&](const ht_random_desc& desc) {
    const Tensor drawn(HT_FLOAT32, {1, 8});
    stream.finish(ht_random(&desc, sequences, drawn, stream));
    return drawn.read();
  };
  EXPECT_TRUE(has_same_bits(
      draw({.struct_size = offsetof(ht_random_desc, scale), .purpose = 3, .scale = 9, .offset = 9}),
      draw(sized<ht_random_desc>({.purpose = 3}))));
}

TEST_P(Arguments, NewerStructIsAcceptedOnlyIfItsNewFieldsAreZero) {
  const Tensor c(HT_FLOAT32, {2, 2});
  struct {
    ht_gemm_args known;
    uint64_t added;
  } newer{gemm_into(c), 0};
  newer.known.struct_size = sizeof newer;
  size_t bytes = 0;
  check(ht_gemm_workspace(&newer.known, stream, &bytes));
  const Buffer scratch(static_cast<int64_t>(bytes), 0);
  stream.finish(ht_gemm(&newer.known, {scratch.data(), bytes}, stream));
  EXPECT_TRUE(has_same_bits(c.read(), squared));

  newer.known.c = y;
  newer.added = 1;
  EXPECT_TRUE(failed_with(HT_UNSUPPORTED, ht_gemm(&newer.known, {scratch.data(), bytes}, stream),
                          {"args sets a field at byte " + std::to_string(sizeof newer.known)}));
}

}  // namespace
}  // namespace ht::test

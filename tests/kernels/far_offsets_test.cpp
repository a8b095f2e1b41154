// Offsets that need more than 32 bits. The simulator charges nothing for memory that is not
// touched.
#include <deque>

#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

constexpr int64_t kFar = (int64_t{1} << 31) + 64, kRoom = 1 << 22;  // in elements

// Hands out bf16 tensors of two samples, which lie `distance` apart.
class Arena {
 public:
  Arena(int64_t distance, const Stream& stream) : distance_(distance), stream_(stream) {
    check(ht_allocate(test_device, 2 * (distance + kRoom), &memory_));
  }
  ~Arena() { ht_free(test_device, memory_); }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  const ht_tensor* output(const Shape& shape) {
    Placed& placed = tensors_.emplace_back(Placed{shape, dense_strides(shape)});
    const int64_t first = std::exchange(used_, used_ + placed.strides[0]);
    placed.strides[0] = distance_;
    placed.view = {static_cast<uint16_t*>(memory_) + first,
                   test_device,
                   static_cast<int32_t>(shape.size()),
                   HT_BFLOAT16,
                   placed.shape.data(),
                   placed.strides.data()};
    return &placed.view;
  }

  const ht_tensor* input(const Shape& shape) {
    const ht_tensor* tensor = output(shape);
    stream_.finish(ht_copy(Tensor(random_.normal(shape, HT_BFLOAT16)), tensor, stream_));
    return tensor;
  }

  Results read_all() const {
    Results all;
    for (const Placed& placed : tensors_) {
      const Tensor dense(HT_BFLOAT16, placed.shape);
      stream_.finish(ht_copy(&placed.view, dense, stream_));
      all["tensor " + std::to_string(all.size())] = dense.read();
    }
    return all;
  }

 private:
  struct Placed {
    Shape shape, strides;
    ht_tensor view;
  };

  int64_t distance_, used_ = 0;
  const Stream& stream_;
  void* memory_ = nullptr;
  Random random_{1};
  std::deque<Placed> tensors_;
};

void attend(Arena& arena, const Stream& stream, int64_t dim) {
  const Shape shape{2, 1, 20, dim};
  const ht_tensor *q = arena.input(shape), *k = arena.input(shape), *v = arena.input(shape),
                  *out = arena.output(shape);
  const Tensor lse(HT_FLOAT32, {2, 1, 20});
  kAttentionForward.run({.q = q, .k = k, .v = v, .out = out, .lse = lse}, stream);
  kAttentionBackward.run({0, nullptr, q, k, v, nullptr, out, lse, arena.input(shape),
                          arena.output(shape), arena.output(shape), arena.output(shape)},
                         stream);
}

void convolve(Arena& arena, const Stream& stream, int32_t kernel, int32_t groups) {
  const auto desc = sized(ht_conv2d_desc{.groups = groups});
  const Shape of_x{2, 4, 12, 32}, of_y{2, 5 - kernel, 13 - kernel, 32};
  const Tensor w(Random(2).normal({32, kernel, kernel, 32 / groups}, HT_BFLOAT16)),
      dw(HT_BFLOAT16, w.shape());
  const ht_tensor* x = arena.input(of_x);
  kConvForward.run({.desc = &desc,
                    .x = x,
                    .weight = w,
                    .sample_bias = arena.input({2, 32}),
                    .residual = arena.input(of_y),
                    .y = arena.output(of_y)},
                   stream);
  kConvBackward.run({.desc = &desc,
                     .x = x,
                     .weight = w,
                     .dy = arena.input(of_y),
                     .dx = arena.output(of_x),
                     .dweight = dw,
                     .dsample_bias = arena.output({2, 32})},
                    stream);
  stream.finish(
      ht_copy(dw.sliced(0, 0, 2), arena.output({2, kernel, kernel, 32 / groups}), stream));
}

void normalise(Arena& arena, const Stream& stream) {
  const auto desc = sized(ht_group_norm_desc{.groups = 4});
  const Shape shape{2, 3, 5, 32};
  const Tensor stats(HT_FLOAT32, {2, 4, 2});
  const ht_tensor* x = arena.input(shape);
  kGroupNormForward.run({.desc = &desc, .x = x, .y = arena.output(shape), .stats = stats}, stream);
  kGroupNormBackward.run(
      {.desc = &desc, .x = x, .stats = stats, .dy = arena.input(shape), .dx = arena.output(shape)},
      stream);
  stream.finish(ht_upsample2x_forward(x, arena.output({2, 6, 10, 32}), stream));
}

HT_GPU_SUITE(FarOffsets);

TEST_P(FarOffsets, A5C1ChangeNoBit) {
  const auto run_all = [&](int64_t distance) {
    Arena arena(distance, stream);
    for (const int64_t dim : {64, 136}) attend(arena, stream, dim);
    for (const int32_t kernel : {2, 3})
      for (const int32_t groups : {1, 32}) convolve(arena, stream, kernel, groups);
    normalise(arena, stream);
    return arena.read_all();
  };
  expect_same_bits(run_all(kFar), run_all(kRoom));
}

}  // namespace
}  // namespace ht::test

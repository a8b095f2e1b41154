// A thread makes the four values of one counter.
#include "kernels/cuda/access.cuh"
#include "kernels/random/philox.hpp"
#include "kernels/random/random.hpp"

namespace ht::cuda {
namespace {

constexpr int kThreads = 256;

struct Args {
  ht_random_desc desc;
  Strided<1> sequences;
  Strided<2> y;
  RunAccess<4> access;
  int64_t length;
  int row_blocks;
};

__global__ void __launch_bounds__(kThreads) draw(const Args a) {
  uint32_t row = blockIdx.x;
  const int64_t counter = int64_t{take_digit(row, a.row_blocks)} * kThreads + threadIdx.x;
  if (4 * counter >= a.length) return;
  const auto sequence = a.sequences.element<uint64_t>(row);
  const auto words =
      philox({static_cast<uint32_t>(counter), a.desc.purpose, static_cast<uint32_t>(sequence),
              static_cast<uint32_t>(sequence >> 32)},
             a.desc.seed);
  float values[4];
  for (int i = 0; i < 4; ++i) values[i] = static_cast<float>(words[i] >> 8) * 0x1p-24F;
  for (int i = 0; i < 4 && a.desc.distribution == HT_RANDOM_NORMAL; i += 2) {
    const float radius = sqrtf(-2 * logf(1 - values[i]));
    float sine, cosine;
    sincospif(2 * values[i + 1], &sine, &cosine);
    values[i] = radius * cosine, values[i + 1] = radius * sine;
  }
  for (float& value : values) value = a.desc.offset + double{a.desc.scale} * value;
  a.access.put(a.y.at(row, 4 * counter), min(a.length - 4 * counter, int64_t{4}), values);
}

void run(Launcher& on, const Random& op) {
  const int64_t length = op.y.shape[1];
  const int row_blocks = divide_up(length, 4 * kThreads);
  on.launch(draw, op.y.shape[0] * row_blocks, kThreads,
            {op.desc, op.sequences, op.y, op.y, length, row_blocks});
}

HT_RUN_ON_GPU(Random);

}  // namespace
}  // namespace ht::cuda

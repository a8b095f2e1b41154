#include <cmath>
#include <numbers>

#include "kernels/random/philox.hpp"
#include "kernels/random/random.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

void draw_four(const ht_random_desc& desc, uint64_t sequence, int64_t index, float* out) {
  const auto words =
      philox({static_cast<uint32_t>(index), desc.purpose, static_cast<uint32_t>(sequence),
              static_cast<uint32_t>(sequence >> 32)},
             desc.seed);
  for (int i = 0; i < 4; ++i) out[i] = static_cast<float>(words[i] >> 8) * 0x1p-24F;
  if (desc.distribution == HT_RANDOM_NORMAL) {
    for (int i = 0; i < 4; i += 2) {
      const float radius = std::sqrt(-2 * std::log(1 - out[i]));
      const float angle = 2 * std::numbers::pi_v<float> * out[i + 1];
      out[i] = radius * std::cos(angle);
      out[i + 1] = radius * std::sin(angle);
    }
  }
  for (int i = 0; i < 4; ++i)
    out[i] = static_cast<float>(desc.offset + double{desc.scale} * out[i]);
}

}  // namespace

Plan plan_on_cpu(const Random& op, Cpu cpu) {
  return Plan([=](std::byte*) {
    constexpr int64_t kChunk = 1024;
    const Blocks chunks{op.y.shape[1], kChunk};
    cpu.parallel_for(op.y.shape[0] * chunks.count(), [&](int64_t task, int) {
      Digits digits(task);
      const Range chunk = digits.take(chunks);
      const int64_t n = digits.rest();
      float values[kChunk];
      for (int64_t i = 0; i < chunk.count; i += 4)
        draw_four(op.desc, op.sequences.element<uint64_t>(n), (chunk.first + i) / 4, values + i);
      simd_table<TileKernels>(cpu).copy(Matrix::of_floats(values), Matrix::of(op.y, n, chunk.first),
                                        1, chunk.count);
    });
  });
}

}  // namespace ht

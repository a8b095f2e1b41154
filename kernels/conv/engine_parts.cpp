#include "kernels/conv/engine_parts.hpp"

#include <bit>

#include "kernels/elementwise/elementwise.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {

const float* pack_biases(const Correlation& op, int64_t sample, Range channels, float* scratch,
                         Cpu cpu) {
  const Matrix bias = Matrix::of(op.bias, channels.first);
  const Matrix sample_bias = Matrix::of(op.sample_bias, sample, channels.first);
  if (!bias && !sample_bias) return nullptr;
  const auto& tiles = simd_table<TileKernels>(cpu);
  tiles.pack(bias ? bias : sample_bias, scratch, 0, 1, channels.count);
  if (bias && sample_bias)
    tiles.finish(scratch, 0, nullptr, sample_bias, Matrix::of_floats(scratch), 1, channels.count);
  return scratch;
}

Slabs::Slabs(const Correlation& op, int64_t pieces, int64_t piece_pixels, int64_t tasks_each,
             WorkspaceLayout& layout)
    : result_(op.w), pieces_(pieces) {
  constexpr int64_t kTasksWanted = 32;
  constexpr int64_t kFewestPixels = 1536;  // below this, a slab's own overhead shows
  const int64_t affordable = std::min(pieces, pieces * piece_pixels / kFewestPixels);
  const auto wanted = std::clamp<int64_t>(affordable, 1, divide_up(kTasksWanted, tasks_each));
  // A power of two shares out evenly on most machines.
  count_ = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(wanted)));
  if (count_ > 1) partials_ = layout.reserve(result_.elements(), count_);
}

View Slabs::partial(std::byte* workspace, int64_t slab) const {
  if (count_ == 1) return result_;
  return View::dense(partials_.in(workspace, slab), DType::f32, result_.dims());
}

void Slabs::add_up(std::byte* workspace, Cpu cpu) const {
  if (count_ == 1) return;
  Elementwise sum{Formula::sum, {}, result_};
  for (int64_t slab = 0; slab < count_; ++slab) sum.inputs.push_back(partial(workspace, slab));
  run_on_cpu(std::move(sum), cpu);
}

}  // namespace ht

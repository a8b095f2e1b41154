// What the CPU's convolution engines share.
#pragma once

#include "kernels/conv/correlation.hpp"
#include "kernels/simd/matrix.hpp"
#include "kernels/simd/scratch.hpp"

namespace ht {

// Writes bias + sample_bias for some output channels to `scratch`, which holds whole vectors, and
// returns it; or returns null if the op has neither.
const float* pack_biases(const Correlation& op, int64_t sample, Range channels, float* scratch,
                         Cpu cpu);

// A weight gradient sums over pixels, and a small layer has too few weights to keep threads busy.
// So the pixels are cut into slabs, each with a partial gradient, which are added in order. The
// cut depends on the shapes alone, never on the thread count.
class Slabs {
 public:
  // `pieces` of `piece_pixels` pixels are dealt among slabs; each slab has `tasks_each` tasks.
  Slabs(const Correlation& op, int64_t pieces, int64_t piece_pixels, int64_t tasks_each,
        WorkspaceLayout& layout);

  int64_t count() const { return count_; }
  Range pieces(int64_t slab) const { return even_part(pieces_, count_, slab); }
  // Where a slab's tasks write, shaped like the op's w.
  View partial(std::byte* workspace, int64_t slab) const;
  void add_up(std::byte* workspace, Cpu cpu) const;

 private:
  View result_;
  int64_t pieces_;
  int64_t count_;
  Slot<float> partials_;
};

}  // namespace ht

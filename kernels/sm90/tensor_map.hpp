// How TMA is told of a tensor.
#pragma once

#include <cuda.h>

#include "kernels/cuda/launcher.hpp"

namespace ht::cuda::sm90 {

constexpr int kSharedLimit = 227 * 1024;

using TensorMap = CUtensorMap;

struct Axis {
  int dim;      // of the view
  int box = 1;  // elements that a copy moves
  int step = 1;
};

// For a staged view in half precision, with no size of 0. The first axis is the view's contiguous
// one; its box is 64 or 32, which sets the swizzle. Empty in a rehearsal, or for an absent view.
TensorMap tensor_map(const Launcher& on, const View& view, std::initializer_list<Axis> axes);

// One block on each multiprocessor takes tiles in turn.
inline int persistent_blocks(const Launcher& on, int64_t tiles) {
  return static_cast<int>(std::min<int64_t>(tiles, on.gpu().multiprocessors));
}

// Why no Hopper kernel takes this dtype on this GPU, or null.
const char* objection_to(const Gpu& gpu, DType dtype);

}  // namespace ht::cuda::sm90

// Copies into and out of the workspace, for tensors that a fast kernel cannot take as they are.
// Such a kernel wants aligned rows, no negative stride, and whole multiples of kChannelMultiple.
#pragma once

#include "kernels/cuda/launcher.hpp"
#include "kernels/elementwise/elementwise.hpp"

namespace ht::cuda {

enum class Need { rows, dense };

bool is_ready(const View& view, Need need = Need::rows);

// The view itself, or a copy whose last dimension is padded with zeros. An absent view stays so.
View readable(Launcher& on, const View& view, Need need = Need::rows);

// The view itself, or scratch memory with a padded last dimension, for write_back to copy from.
View writable(Launcher& on, const View& view);
void write_back(Launcher& on, const View& staged, const View& view);

void map(Launcher& on, const Elementwise& op);
// y = x, of one shape; converts between floats.
inline void copy(Launcher& on, const View& x, const View& y) { map(on, {Formula::copy, {x}, y}); }

// The last dimension in vectors.
inline int64_t chunks_of(const View& view) {
  return view.shape[view.rank - 1] * size_of(view.dtype) / kVectorBytes;
}

}  // namespace ht::cuda

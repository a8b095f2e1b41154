// The GPU's convolution engines. Each takes a correlation whose tensors have been staged.
#pragma once

#include "kernels/conv/correlation.hpp"
#include "kernels/cuda/staging.hpp"
#include "kernels/cuda/work.hpp"

namespace ht::cuda {

// Images are [N,H,W,G,C/G] and w is dense, with channels padded as staging.hpp says. bias is
// [G,K/G] and sample_bias [N,G,K/G]. w keeps its true count of filters.
struct Staged : Correlation {
  int64_t pixels() const { return y.shape[0] * y.shape[1] * y.shape[2]; }
};

// Kernels count rows, columns and pixels in 32 bits.
void require_narrow_extents(const Correlation& op);

// For a kernel whose tiles take channels and filters in these multiples.
Work work_of(const Launcher& on, const char* kind, const Correlation& op, int channels,
             int filters);

// These two stage their tensors, and take any layer.
void correlate(Launcher& on, const Correlation& op);
void sum_weight_gradient(Launcher& on, const Correlation& op);

bool suits_patches(const Staged& op);
void correlate_patches(Launcher& on, const Staged& op);
void correlate_gathered(Launcher& on, const Staged& op);
// Here all channels count as one group, and w is [1,1,R,S,C].
bool suits_depthwise_tiles(const Staged& op);
void correlate_depthwise_tiles(Launcher& on, const Staged& op);
void correlate_depthwise(Launcher& on, const Staged& op);

// Sums of a weight gradient, each over one slab of the pixels: [slabs,G,K,R,S,C] in fp32, where K
// and C may be padded; or absent, if they went straight into w. `alike_for_any_filters` keeps the
// number of filters out of the order.
View sum_slabs(Launcher& on, const Correlation& op, bool alike_for_any_filters = false);
View sum_depthwise_tiles(Launcher& on, const Staged& op);
View sum_depthwise_slabs(Launcher& on, const Staged& op);

// w = the slabs' sum, in order, plus the addends, which have w's shape or are absent.
void add_slabs(Launcher& on, const View& slabs, const View& w, const View& first = {},
               const View& second = {});

// Splits the last dimension by group.
View by_groups(View view, int64_t groups);

}  // namespace ht::cuda

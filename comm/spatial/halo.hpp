// Each rank holds one run of slices of a whole, and wants another. Halos are such a case, however
// many ranks they span, and so is gathering everything.
#pragma once

#include "comm/spatial/pipeline.hpp"
#include "halotile/spatial.h"

namespace ht {

struct Reach {
  const char* what;  // for messages
  int dim;
  std::vector<Range> wanted;  // by rank, within the whole
};

Reach reach_everything(const Pipeline& pipeline, const char* what, int dim);

// Fills `wide` with the slices that this rank wants. It may be those very slices of `part`.
void widen(Pipeline& pipeline, const Reach& reach, const View& part, const View& wide);

// The transpose: `part` becomes `residual`, if present, plus each rank's `wide` where they overlap.
void narrow_sum(Pipeline& pipeline, const Reach& reach, const View& wide, const View& residual,
                const View& part);

void halo_forward(const ht_halo_args& args, Pipeline& pipeline);
void halo_backward(const ht_halo_args& args, Pipeline& pipeline);

}  // namespace ht

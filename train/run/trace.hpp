// With trace=true, each step leaves all that is needed to replay it in another framework.
#pragma once

#include "train/diffusion/objective.hpp"
#include "train/files/file.hpp"

namespace train {

// Collective. `predictions` is [N,H,W,C], and zero where another rank made them.
void write_trace(const fs::path& path, const Parameters& parameters, const Schedule& schedule,
                 const Examples& batch, const Tensor& predictions, double loss_scale);

}  // namespace train

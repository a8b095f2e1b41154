#pragma once

#include <vector>

#include "train/files/file.hpp"

namespace train {

struct LossPoint {
  int64_t step;
  double loss;
};

// An SVG chart of each step's loss and of a running mean, on a logarithmic scale.
void write_loss_curve(const fs::path& path, const std::vector<LossPoint>& points);

}  // namespace train

#pragma once

#include <vector>

#include "train/base/shape.hpp"
#include "train/files/png.hpp"

namespace train {

// Writes pictures [N,C,H,W], in -1..1, as a PNG grid filled row by row. Small pictures are enlarged
// by a whole factor, to at least 64 pixels.
void write_picture_grid(const fs::path& path, const std::vector<float>& pixels, const Shape& shape,
                        int64_t columns);

}  // namespace train

#pragma once

#include "kernels/layer_norm/layer_norm.hpp"
#include "kernels/simd/dispatch.hpp"

namespace ht {

// Some rows of one sample. Scratch and sums are rows of `pitch` floats.
struct NormRows {
  static constexpr int kScratchRows = 11;
  static int64_t pitch_for(int64_t channels) { return round_up(channels, kMaxLanes) + kMaxLanes; }

  int64_t sample;
  Range rows;
  float* scratch;
  int64_t pitch;
};

struct LayerNormKernels {
  void (*forward)(const LayerNorm&, const NormRows&);
  // Writes the kChannelSums rows of `sums`.
  void (*backward)(const LayerNormBackward&, const NormRows&, float* sums);
  // Adds up `parts` such sums a sample, for up to kMaxLanes channels, and writes their gradients.
  void (*finish)(const LayerNormBackward&, const float* sums, int64_t parts, int64_t pitch,
                 int64_t channel);
};
HT_DECLARE_SIMD_TABLE(LayerNormKernels);

}  // namespace ht

// The transforms of Winograd's F(4x4, 3x3), with vectors running across channels.
#pragma once

#include "kernels/simd/dispatch.hpp"
#include "kernels/simd/matrix.hpp"

namespace ht {

constexpr int kWinogradPoints = 36;

// The 36 values of a transformed tile: point i of channel c is data[i * stride + c]. Rows hold
// whole vectors.
struct Points {
  float* data;
  int64_t stride;
};

// Some channels of the tile whose top left pixel is (h, w). Pixels outside the image read as zero
// and are not written.
struct ImageTile {
  Image image;
  int64_t h, w, channels;
};

struct WinogradKernels {
  void (*from_input)(const ImageTile& x, Points to);             // 6x6 pixels
  void (*from_output_gradient)(const ImageTile& dy, Points to);  // 4x4 pixels
  // Adds the optional bias row, and the same tile of the optional residual image.
  void (*to_output)(Points from, const float* bias, const Image& residual, const ImageTile& y);
  // Tap i of the 3x3 kernel is at taps[i * tap_stride]. Both take `count` floats, in whole vectors.
  // The first gives one row of 6 points.
  void (*from_weights)(const float* taps, int64_t tap_stride, int row, Points to, int64_t count);
  void (*to_weight_gradient)(Points from, float* taps, int64_t tap_stride, int64_t count);
};
HT_DECLARE_SIMD_TABLE(WinogradKernels);

}  // namespace ht

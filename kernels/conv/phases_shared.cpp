// Along each image dimension, only every stride-th tap touches the input positions `phase`, `phase`
// + stride and so on. So their gradient is a correlation of stride 1 with those taps reversed, and
// no time goes into the zeros that a dilated dy would hold.
#include "kernels/conv/correlation.hpp"

namespace ht {
namespace {

void keep_phase(Correlation& op, int dim, int64_t phase, int64_t stride, int64_t& pad) {
  const int64_t first_tap = ((phase + pad) % stride + stride) % stride;
  const int64_t taps = divide_up(std::max<int64_t>(op.w.shape[dim + 1] - first_tap, 0), stride);
  const int64_t positions = divide_up(op.y.shape[dim] - phase, stride);
  op.w = op.w.sliced(dim + 1, first_tap + (taps - 1) * stride, taps, -stride);
  op.y = op.y.sliced(dim, phase, positions, stride);
  op.residual = op.residual.sliced(dim, phase, positions, stride);
  pad = taps - 1 - (phase + pad - first_tap) / stride;
}

}  // namespace

std::vector<Correlation> InputGradient::phases() const {
  std::vector<Correlation> all;
  for (int64_t row = 0; row < std::min(stride_h, x.shape[1]); ++row) {
    for (int64_t column = 0; column < std::min(stride_w, x.shape[2]); ++column) {
      Correlation& op = all.emplace_back(Correlation{.engine = engine,
                                                     .x = y,
                                                     .w = w.transposed(1, 4),
                                                     .y = x,
                                                     .bias = bias,
                                                     .sample_bias = sample_bias,
                                                     .residual = residual,
                                                     .pad_top = pad_top,
                                                     .pad_left = pad_left});
      keep_phase(op, 1, row, stride_h, op.pad_top);
      keep_phase(op, 2, column, stride_w, op.pad_left);
    }
  }
  return all;
}

}  // namespace ht

// Stages a correlation's tensors, and picks its sm_80 kernel.
#include "kernels/conv/conv_cuda.hpp"

namespace ht::cuda {
namespace {

// [G,1,R,S,1] as [1,1,R,S,G].
View channels_last(const View& w) { return w.transposed(0, 4); }

}  // namespace

void require_narrow_extents(const Correlation& op) {
  narrow(op.x.shape[1], "x's height");
  narrow(op.x.shape[2], "x's width");
  narrow(op.y.shape[0] * op.y.shape[1] * op.y.shape[2], "the output's pixel count");
  narrow(std::abs(op.pad_top) + op.y.shape[1] * op.stride_h + op.taps_h(), "the padded height");
  narrow(std::abs(op.pad_left) + op.y.shape[2] * op.stride_w + op.taps_w(), "the padded width");
}

Work work_of(const Launcher& on, const char* kind, const Correlation& op, int channels,
             int filters) {
  const int64_t pixels = op.y.shape[0] * op.y.shape[1] * op.y.shape[2];
  const int64_t weights = op.groups() * op.taps_h() * op.taps_w() *
                          round_up(op.inputs(), channels) * round_up(op.outputs(), filters);
  return {on,
          kind,
          bytes_held({op.x, op.w, op.y, op.residual}),
          static_cast<double>(pixels) * static_cast<double>(weights),
          {{"pixels", pixels}, {"channels", op.inputs()}, {"filters", op.outputs()}}};
}

void sum_weight_gradient(Launcher& on, const Correlation& op) {
  if (op.engine != ConvEngine::depthwise) return add_slabs(on, sum_slabs(on, op), op.w);
  Staged staged{op};
  staged.x = readable(on, by_groups(op.x, 1));
  staged.y = readable(on, by_groups(op.y, 1));
  const Work work(on, "depthwise", bytes_held({op.x, op.y}));
  const auto sum = suits_depthwise_tiles(staged) ? sum_depthwise_tiles : sum_depthwise_slabs;
  add_slabs(on, sum(on, staged), channels_last(op.w));
}

View by_groups(View view, int64_t groups) { return view.split(view.rank - 1, groups); }

void correlate(Launcher& on, const Correlation& op) {
  if (op.y.elements() == 0) return;
  const bool is_depthwise = op.engine == ConvEngine::depthwise;
  const int64_t groups = is_depthwise ? 1 : op.groups();
  const View y = by_groups(op.y, groups);
  Staged staged{op};
  for (View* input : {&staged.x, &staged.bias, &staged.sample_bias, &staged.residual})
    *input = readable(on, by_groups(*input, groups));
  staged.w = readable(on, is_depthwise ? channels_last(op.w) : op.w, Need::dense);
  staged.y = writable(on, y);
  const Work work = is_depthwise ? Work(on, "depthwise", bytes_held({op.x, op.y, op.residual}))
                                 : work_of(on, "conv_sm80", staged, kChannelMultiple, 32);
  if (is_depthwise && suits_depthwise_tiles(staged))
    correlate_depthwise_tiles(on, staged);
  else if (is_depthwise)
    correlate_depthwise(on, staged);
  else if (suits_patches(staged))
    correlate_patches(on, staged);
  else
    correlate_gathered(on, staged);
  write_back(on, staged.y, y);
}

}  // namespace ht::cuda

// Hopper's kernel takes the frame taps as it does the channels, so no frame is copied.
#include "kernels/conv3d/video.hpp"
#include "kernels/reduce/reduce.hpp"

namespace ht {
namespace {

// Each sample's frames are a batch. `w` is [D,K,R,S,C].
Plan plan_frames(const View& x, const View& w, const View& bias, const View& residual,
                 const View& y, const std::array<int64_t, 3>& pads, const Stream& stream) {
  Plan plan;
  for (int64_t sample = 0; sample < x.shape[0]; ++sample) {
    const Correlation frames{.x = frames_of(x, sample, {0, x.shape[1]}),
                             .w = w,
                             .y = frames_of(y, sample, {0, y.shape[1]}),
                             .bias = bias,
                             .residual = frames_of(residual, sample, {0, y.shape[1]}),
                             .pad_top = pads[1],
                             .pad_left = pads[2]};
    plan.then(plan_on_gpu(FrameCorrelation{frames, pads[0]}, stream.gpu()));
  }
  return plan;
}

Plan plan_forward(const Video& video, const View& bias, const View& residual,
                  const Stream& stream) {
  return plan_frames(video.x, video.w.transposed(0, 1), bias, residual, video.y,
                     {video.pad, video.frame.pad_top, video.frame.pad_left}, stream);
}

Plan plan_dx(const Video& video, const View& dx, const Stream& stream) {
  View w = video.w.transposed(0, 1).transposed(1, 4);
  for (const int dim : {0, 2, 3}) w = w.sliced(dim, w.shape[dim] - 1, w.shape[dim], -1);
  return plan_frames(
      video.y, w, {}, {}, dx,
      {video.taps() - 1 - video.pad, 2 - video.frame.pad_top, 2 - video.frame.pad_left}, stream);
}

// Each frame tap's gradient is a 2D one, over the frames that it sees.
void add_weight_gradients(Composition& plan, const Video& video, const View& dw,
                          const View& dbias) {
  const View part = plan.scratch(DType::f32, video.w.squeezed(1).dims());
  const View total = plan.scratch(DType::f32, video.w.dims());
  const View sample_sums = plan.scratch(DType::f32, {1, video.x.shape[0], 1, video.w.shape[0]});
  plan.clear(total);
  for (int64_t sample = 0; sample < video.x.shape[0]; ++sample) {
    const Range all{0, video.y.shape[1]};
    if (dbias)
      plan.then(plan_on(plan.stream(), ChannelSums{frames_of(video.y, sample, all),
                                                   {},
                                                   View::dense(sample_sums.at(0, sample),
                                                               DType::f32, {video.w.shape[0]})}));
    for (int64_t tap = 0; dw && tap < video.taps(); ++tap) {
      const Range seen = video.seeing(tap, all, {0, video.x.shape[1]});
      if (seen.count == 0) continue;
      const Correlation layer = check_layer(
          video.frame, frames_of(video.x, sample, {video.input_of(seen.first, tap), seen.count}),
          video.w.squeezed(1), frames_of(video.y, sample, seen), plan.stream());
      const View of_tap = total.sliced(1, tap, 1).squeezed(1);
      plan.then(plan_gradients(layer, {.dw = part}, plan.stream()));
      plan.map(Formula::sum, {of_tap, part}, of_tap);
    }
  }
  if (dw) plan.copy(total, dw);
  if (dbias) plan.then(plan_on(plan.stream(), ChannelSums{sample_sums, {}, dbias}));
}

}  // namespace

const VideoMethod kFramesInPlace{plan_forward, plan_dx, add_weight_gradients};

bool suits_frames_in_place(const Video& video, const Stream& stream) {
  const auto& size = video.w.shape;
  return stream.is_gpu() && stream.gpu().capability == kHopper && video.w.dtype != DType::f32 &&
         video.stride == 1 && video.frame.stride_h == 1 && video.frame.stride_w == 1 &&
         size[2] == 3 && size[3] == 3 && std::min(size[0], size[4]) >= kFewestHopperChannels &&
         video.x.elements() > 0;
}

}  // namespace ht

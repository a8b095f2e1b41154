// A 3D convolution is a 2D one over frames that are stacked as channels. The stack costs D copies
// of each frame, against the 27 products of each of its values with each filter; in return every 2D
// engine serves, and each output is one sum, rounded once.
#include "kernels/conv3d/video.hpp"

namespace ht {
namespace {

constexpr int64_t kStackElements = int64_t{1} << 25;  // at most, unless one frame needs more

// Room for D frames of `video` side by side, for as many of `total` positions as fit at once.
class Stack {
 public:
  Stack(Composition& plan, const View& video, int64_t taps, int64_t total)
      : plan_(plan), channels_(video.shape[4]) {
    const int64_t each = std::max<int64_t>(video.shape[2] * video.shape[3] * channels_ * taps, 1);
    runs = Blocks::balanced(total, std::max<int64_t>(kStackElements / each, 1));
    all_ = plan.scratch(video.dtype, {runs.size, video.shape[2], video.shape[3], taps * channels_});
  }

  View first(int64_t count) const { return all_.sliced(0, 0, count); }

  // Of the first `count` positions, every `step`-th from `position` gets a frame, and the rest
  // zeros.
  void set(int64_t tap, int64_t count, const View& frames, int64_t position, int64_t step) {
    const View slot = first(count).sliced(3, tap * channels_, channels_);
    if (frames.shape[0] < count) plan_.clear(slot);
    plan_.copy(frames, slot.sliced(0, position, frames.shape[0], step));
  }

  Blocks runs;

 private:
  Composition& plan_;
  int64_t channels_;
  View all_;
};

// Calls body(the stacked inputs, sample, run) for each run of output frames.
template <class Body>
void for_each_output_run(Composition& plan, const Video& video, const Body& body) {
  Stack stack(plan, video.x, video.taps(), video.y.shape[1]);
  for (int64_t sample = 0; sample < video.x.shape[0]; ++sample) {
    for (int64_t index = 0; index < stack.runs.count(); ++index) {
      const Range run = stack.runs[index];
      for (int64_t tap = 0; tap < video.taps(); ++tap) {
        const Range seen = video.seeing(tap, run, {0, video.x.shape[1]});
        stack.set(
            tap, run.count,
            frames_of(video.x, sample, {video.input_of(seen.first, tap), seen.count}, video.stride),
            seen.first - run.first, 1);
      }
      body(stack.first(run.count), sample, run);
    }
  }
}

// [K,R,S,D*C], and the same memory as [K,D,R,S,C].
std::pair<View, View> stacked_weights(Composition& plan, const View& w, DType dtype) {
  const auto& size = w.shape;
  const View apart = plan.scratch(dtype, {size[0], size[2], size[3], size[1], size[4]});
  return {View::dense(apart.data, dtype, {size[0], size[2], size[3], size[1] * size[4]}),
          apart.transposed(2, 3).transposed(1, 2)};
}

void add_weight_gradients(Composition& plan, const Video& video, const View& dw,
                          const View& dbias) {
  const View part = stacked_weights(plan, video.w, DType::f32).first;
  const auto [total, total_as_w] = stacked_weights(plan, video.w, DType::f32);
  const View bias_part = plan.scratch(DType::f32, {video.w.shape[0]});
  const View bias_total = plan.scratch(DType::f32, {video.w.shape[0]});
  View shape = part;
  shape.dtype = video.w.dtype;
  plan.clear(total);
  plan.clear(bias_total);
  for_each_output_run(plan, video, [&, total = total](const View& x, int64_t sample, Range run) {
    const View dy = frames_of(video.y, sample, run);
    const Correlation layer = check_layer(video.frame, x, shape, dy, plan.stream());
    plan.then(plan_gradients(layer, {.dw = dw ? part : View{}, .dbias = dbias ? bias_part : View{}},
                             plan.stream()));
    if (dw) plan.map(Formula::sum, {total, part}, total);
    if (dbias) plan.map(Formula::sum, {bias_total, bias_part}, bias_total);
  });
  if (dw) plan.copy(total_as_w, dw);
  if (dbias) plan.copy(bias_total, dbias);
}

// Here the frames of dy are stacked, as if each tap had filters of its own.
void add_input_gradient(Composition& plan, const Video& video, const View& dx) {
  const auto& size = video.w.shape;
  const View by_tap = plan.scratch(video.w.dtype, {size[1], size[0], size[2], size[3], size[4]});
  plan.copy(video.w.transposed(0, 1), by_tap);
  const View w =
      View::dense(by_tap.data, by_tap.dtype, {size[1] * size[0], size[2], size[3], size[4]});
  Stack stack(plan, video.y, video.taps(), dx.shape[1]);
  for (int64_t sample = 0; sample < dx.shape[0]; ++sample) {
    for (int64_t index = 0; index < stack.runs.count(); ++index) {
      const Range run = stack.runs[index];
      for (int64_t tap = 0; tap < video.taps(); ++tap) {
        const Range seen = video.seeing(tap, {0, video.y.shape[1]}, run);
        stack.set(tap, run.count, frames_of(video.y, sample, seen),
                  video.input_of(seen.first, tap) - run.first, video.stride);
      }
      const View frames = frames_of(dx, sample, run);
      const Correlation layer =
          check_layer(video.frame, frames, w, stack.first(run.count), plan.stream());
      plan.then(plan_gradients(layer, {.dx = frames}, plan.stream()));
    }
  }
}

Plan plan_forward(const Video& video, const View& bias, const View& residual,
                  const Stream& stream) {
  return Composition::plan(stream, [=](Composition& plan) {
    const auto stacked = stacked_weights(plan, video.w, video.w.dtype);
    plan.copy(video.w, stacked.second);
    for_each_output_run(plan, video, [&](const View& inputs, int64_t sample, Range run) {
      const View y = frames_of(video.y, sample, run);
      Correlation layer = check_layer(video.frame, inputs, stacked.first, y, plan.stream());
      layer.bias = bias;
      layer.residual = frames_of(residual, sample, run);
      plan.then(plan_on(plan.stream(), layer));
    });
  });
}

Plan plan_dx(const Video& video, const View& dx, const Stream& stream) {
  return Composition::plan(stream, [=](Composition& plan) { add_input_gradient(plan, video, dx); });
}

}  // namespace

const VideoMethod kStackedFrames{plan_forward, plan_dx, add_weight_gradients};

}  // namespace ht

// A 3D convolution is a 2D one over frames that are stacked as channels. The stack costs D copies
// of each frame, against the 27 products of each of its values with each filter; in return every 2D
// engine serves, and each output is one sum, rounded once.
#include "kernels/conv3d/conv3d.hpp"

#include "kernels/composition.hpp"
#include "kernels/conv/layer.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {
namespace {

constexpr int64_t kStackElements = int64_t{1} << 25;  // at most, unless one frame needs more

struct Video {
  ht_conv2d_desc frame;
  int64_t stride, pad;
  View x, w, y;  // y may be its gradient

  int64_t taps() const { return w.shape[1]; }

  // Of the output frames `outputs`, those at which this tap sees one of the input frames `inputs`.
  Range seeing(int64_t tap, Range outputs, Range inputs) const {
    const auto first_to_see = [&](int64_t input) {
      return std::clamp(divide_up(std::max<int64_t>(input + pad - tap, 0), stride), outputs.first,
                        outputs.end());
    };
    return {first_to_see(inputs.first), first_to_see(inputs.end()) - first_to_see(inputs.first)};
  }
  int64_t input_of(int64_t output, int64_t tap) const { return output * stride + tap - pad; }
};

// Some frames of one sample, as a batch of images.
View frames_of(const View& video, int64_t sample, Range frames, int64_t step = 1) {
  return video.sliced(0, sample, 1).sliced(1, frames.first, frames.count, step).squeezed(0);
}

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

// Calls body(the stacked inputs, the outputs) for each run of output frames.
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
      body(stack.first(run.count), frames_of(video.y, sample, run));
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
  const auto [part, part_as_w] = stacked_weights(plan, video.w, DType::f32);
  const auto [total, total_as_w] = stacked_weights(plan, video.w, DType::f32);
  const View bias_part = plan.scratch(DType::f32, {video.w.shape[0]});
  const View bias_total = plan.scratch(DType::f32, {video.w.shape[0]});
  View shape = part;
  shape.dtype = video.w.dtype;
  plan.clear(total);
  plan.clear(bias_total);
  for_each_output_run(plan, video, [&, part = part, total = total](const View& x, const View& dy) {
    const Correlation layer = check_layer(video.frame, x, shape, dy, plan.stream());
    plan.then(plan_gradients(layer, {.dw = dw ? part : View{}, .dbias = bias_part}, plan.stream()));
    if (dw) plan.map(Formula::sum, {total, part}, total);
    plan.map(Formula::sum, {bias_total, bias_part}, bias_total);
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

Video check_video(const ht_conv3d_desc* given, const View& x, const View& w, const View& y,
                  const Stream& stream) {
  const ht_conv3d_desc desc = read_optional_struct(given, "desc");
  const Video video{
      read_conv_desc(desc.frame), desc.stride_t == 0 ? 1 : desc.stride_t, desc.pad_front, x, w, y};
  require_range("stride_t", video.stride, 1, 1024);
  require_range("pad_front", desc.pad_front, 0, INT32_MAX);
  require_range("pad_back", desc.pad_back, 0, INT32_MAX);
  if (video.frame.groups != 1 || video.frame.whole_height != 0 || video.frame.upsample != 0 ||
      video.frame.input_activation != 0)
    fail(HT_UNSUPPORTED,
         "frame sets groups, a band, upsample or input_activation, but a 3D convolution takes none "
         "of them");
  require_rank(x, 5, "[N,T,H,W,C]");
  require_rank(w, 5, "[K,D,R,S,C]");
  require_rank(y, 5, "[N,O,P,Q,K]");
  const int64_t padded = x.shape[1] + desc.pad_front + desc.pad_back;
  if (video.taps() == 0 || video.taps() > padded)
    refuse("the kernel spans ", video.taps(),
           " frames, but must span from 1 to the padded input's ", padded,
           "; add padding or use more frames");
  require_shape(
      y,
      {x.shape[0], (padded - video.taps()) / video.stride + 1, y.shape[2], y.shape[3], w.shape[0]},
      "[N,O,P,Q,K]");
  check_layer(video.frame, x.squeezed(1), w.squeezed(1), y.squeezed(1), stream);
  return video;
}

void check_bias(const View& bias, const View& w) {
  require_shape(bias, {w.shape[0]}, "[K]");
  require_same_dtype_or_f32(bias, w);
}

}  // namespace

Plan plan_conv3d_forward(const ht_conv3d_forward_args& args, Operands& operands,
                         const Stream& stream) {
  const View x = operands.input(args.x, "x"), w = operands.input(args.w, "w");
  const View bias = operands.optional_input(args.bias, "bias");
  const Video video = check_video(args.desc, x, w, operands.output(args.y, "y"), stream);
  check_bias(bias, w);
  return Composition::plan(stream, [=](Composition& plan) {
    const auto stacked = stacked_weights(plan, w, w.dtype);
    plan.copy(w, stacked.second);
    for_each_output_run(plan, video, [&](const View& inputs, const View& y) {
      Correlation layer = check_layer(video.frame, inputs, stacked.first, y, plan.stream());
      layer.bias = bias;
      plan.then(plan_on(plan.stream(), layer));
    });
  });
}

Plan plan_conv3d_backward(const ht_conv3d_backward_args& args, Operands& operands,
                          const Stream& stream) {
  const View x = operands.input(args.x, "x"), w = operands.input(args.w, "w");
  const Video video = check_video(args.desc, x, w, operands.input(args.dy, "dy"), stream);
  const View dx = operands.optional_output(args.dx, "dx"),
             dw = operands.optional_output(args.dw, "dw");
  const View dbias = operands.optional_output(args.dbias, "dbias");
  require_same_shape(dx, x);
  require_same_dtype(dx, x);
  require_same_shape(dw, w);
  require_same_dtype_or_f32(dw, w);
  check_bias(dbias, w);
  Plan plan;
  if (dw || dbias)
    plan.then(Composition::plan(
        stream, [=](Composition& each) { add_weight_gradients(each, video, dw, dbias); }));
  if (dx)
    plan.then(
        Composition::plan(stream, [=](Composition& each) { add_input_gradient(each, video, dx); }));
  return plan;
}

}  // namespace ht

// Checks a 3D convolution's operands.
#include "kernels/conv3d/conv3d.hpp"

#include "kernels/conv3d/video.hpp"
#include "runtime/sized_struct.hpp"

namespace ht {
namespace {

const VideoMethod& method_for(const Video& video, const Stream& stream) {
  return suits_frames_in_place(video, stream) ? kFramesInPlace : kStackedFrames;
}

Video check_video(const ht_conv3d_desc* given, const View& x, const View& w, const View& y,
                  const Stream& stream) {
  const ht_conv3d_desc desc = read_optional_struct(given, "desc");
  Video video{
      read_conv_desc(desc.frame), desc.stride_t == 0 ? 1 : desc.stride_t, desc.pad_front, x, w, y};
  video.frame.allow_vendor = 0;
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
  const View x = operands.input(args.x, "x"), w = operands.input(args.weight, "weight");
  const View bias = operands.optional_input(args.bias, "bias");
  const View residual = operands.optional_input(args.residual, "residual");
  const Video video =
      check_video(args.desc, x, w, operands.output(args.y, "y", {residual}), stream);
  require_same_shape(residual, video.y);
  require_same_dtype(residual, video.y);
  check_bias(bias, w);
  return method_for(video, stream).forward(video, bias, residual, stream);
}

Plan plan_conv3d_backward(const ht_conv3d_backward_args& args, Operands& operands,
                          const Stream& stream) {
  const View x = operands.input(args.x, "x"), w = operands.input(args.weight, "weight");
  const Video video = check_video(args.desc, x, w, operands.input(args.dy, "dy"), stream);
  const View dx = operands.optional_output(args.dx, "dx"),
             dw = operands.optional_output(args.dweight, "dweight");
  const View dbias = operands.optional_output(args.dbias, "dbias");
  require_same_shape(dx, x);
  require_same_dtype(dx, x);
  require_same_shape(dw, w);
  require_same_dtype_or_f32(dw, w);
  check_bias(dbias, w);
  const VideoMethod& method = method_for(video, stream);
  Plan plan;
  if (dw || dbias)
    plan.then(Composition::plan(
        stream, [=](Composition& each) { method.add_weight_gradients(each, video, dw, dbias); }));
  if (dx) plan.then(method.input_gradient(video, dx, stream));
  return plan;
}

}  // namespace ht

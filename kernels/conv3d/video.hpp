// A checked 3D convolution, and the two ways to do it.
#pragma once

#include "kernels/composition.hpp"
#include "kernels/conv/layer.hpp"

namespace ht {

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
inline View frames_of(const View& video, int64_t sample, Range frames, int64_t step = 1) {
  return video.sliced(0, sample, 1).sliced(1, frames.first, frames.count, step).squeezed(0);
}

struct VideoMethod {
  Plan (*forward)(const Video& video, const View& bias, const View& residual, const Stream& stream);
  Plan (*input_gradient)(const Video& video, const View& dx, const Stream& stream);
  // Either may be absent.
  void (*add_weight_gradients)(Composition& plan, const Video& video, const View& dw,
                               const View& dbias);
};

extern const VideoMethod kStackedFrames, kFramesInPlace;
bool suits_frames_in_place(const Video& video, const Stream& stream);

}  // namespace ht

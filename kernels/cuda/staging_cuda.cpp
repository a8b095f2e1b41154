#include "kernels/cuda/staging.hpp"

namespace ht::cuda {
namespace {

int64_t channels_of(const View& view) { return view.shape[view.rank - 1]; }

View padded_scratch(Launcher& on, View view) {
  view.shape[view.rank - 1] = round_up(channels_of(view), kChannelMultiple);
  return on.scratch(view.dtype, view.dims());
}

View unpadded(const View& staged, const View& view) {
  return staged.sliced(view.rank - 1, 0, channels_of(view));
}

}  // namespace

bool is_ready(const View& view, Need need) {
  if (!view) return true;
  const auto is_negative = [](int64_t stride) { return stride < 0; };
  return has_aligned_rows(view) && channels_of(view) % kChannelMultiple == 0 &&
         std::ranges::none_of(view.strides, is_negative) && (need == Need::rows || view.is_dense());
}

View readable(Launcher& on, const View& view, Need need) {
  if (is_ready(view, need)) return view;
  const View staged = padded_scratch(on, view);
  if (channels_of(staged) != channels_of(view)) on.clear(staged);
  copy(on, view, unpadded(staged, view));
  return staged;
}

View writable(Launcher& on, const View& view) {
  return is_ready(view, Need::rows) ? view : padded_scratch(on, view);
}

void write_back(Launcher& on, const View& staged, const View& view) {
  if (!is_ready(view, Need::rows)) copy(on, unpadded(staged, view), view);
}

}  // namespace ht::cuda

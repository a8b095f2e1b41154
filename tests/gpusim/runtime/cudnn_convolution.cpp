#include "tests/gpusim/runtime/cudnn_convolution.hpp"

#include <cstring>
#include <vector>

#include "tests/gpusim/base/settings.hpp"
#include "tests/gpusim/runtime/library.hpp"

namespace gpusim {
namespace {

using Values = std::array<std::vector<float>, 3>;

// Adds the products of one tap at one pixel. `at` holds where the channels start in x and in the
// first filter, and where the filters start in y.
void add_tap(Values& values, int result, std::array<int64_t, 3> at, int64_t channels,
             int64_t filters) {
  const int64_t filter_size = std::ssize(values[1]) / filters;
  for (int64_t k = 0; k < filters; ++k) {
    float *x = &values[0][at[0]], *w = &values[1][at[1] + k * filter_size],
          &y = values[2][at[2] + k];
    for (int64_t c = 0; c < channels; ++c)
      result == 0 ? x[c] += w[c] * y : result == 1 ? w[c] += x[c]* y : y += x[c] * w[c];
  }
}

}  // namespace

void Convolution::operator()() const {
  if (settings().dry) return;
  const auto span_of = [&](const Tensor& tensor) {
    return device_span(tensor.data, tensor.count() * tensor.format.bits() / 8, device, "cuDNN");
  };
  Values values;
  for (int i = 0; i < 3; ++i)
    values[i] = i == result ? std::vector<float>(tensors[i].count())
                            : read_floats(span_of(tensors[i]), tensors[i].format,
                                          tensors[i].count(), "cuDNN");

  const auto [batch, channels, height, width] = tensors[0].sizes;
  const int64_t filters = tensors[1].sizes[0], taps_h = tensors[1].sizes[2],
                taps_w = tensors[1].sizes[3];
  const int64_t rows = tensors[2].sizes[2], columns = tensors[2].sizes[3];
  for (int64_t pixel = 0; pixel < batch * rows * columns; ++pixel)
    for (int64_t step = 0; step < taps_h * taps_w; ++step) {
      // As in the real one, the order depends on the batch and the rows.
      const int64_t tap = (step + batch + rows) % (taps_h * taps_w);
      const int64_t row = pixel / columns % rows * strides[0] + tap / taps_w - pads_before[0];
      const int64_t column = pixel % columns * strides[1] + tap % taps_w - pads_before[1];
      if (row < 0 || row >= height || column < 0 || column >= width) continue;
      const int64_t input = (pixel / columns / rows * height + row) * width + column;
      add_tap(values, result, {input * channels, tap * channels, pixel * filters}, channels,
              filters);
    }
  for (float& value : values[result]) value *= is_sound ? 1 : 1.01F;
  write_floats(span_of(tensors[result]), tensors[result].format, values[result]);
}

}  // namespace gpusim

// Checks conv_forward.cuh.
#include "conv_forward.cuh"
#include "harness.cuh"

struct ConvCase {
  int batch, height, width, channels, filters;
  int top = 1, bottom = 1, left = 1, right = 1;  // padding
  int out_height() const { return height + top + bottom - 2; }
  int out_width() const { return width + left + right - 2; }
};

constexpr ConvCase kCases[] = {
    {1, 1, 1, 8, 8},                  // smaller than the filter
    {1, 19, 17, 72, 72},              // every size is ragged
    {1, 9, 19, 128, 8, 1, 0, 0, 1},   // the top right tile of an image
    {2, 10, 10, 32, 40, 0, 0, 0, 0},  // no padding, one step
};

struct Images : Buffer<bf16> {
  int height, width, channels;
  Images(int batch, int rows, int columns, int depth)
      : Buffer(int64_t{kSets} * batch * rows * columns * depth),
        height(rows),
        width(columns),
        channels(depth) {}
  ImageView view(int set) const {
    const int64_t row = int64_t{width} * channels;
    return {data() + set * (count() / kSets), height * row, row, channels, height, width, channels};
  }
};

// Against a plain fp64 loop, at every `stride`th element of a dense y.
double conv_error(const ConvArgs& a, int stride) {
  return relative_error(a.batch * a.y.image_stride / stride, [=] __device__(int64_t sample) {
    const int64_t i = sample * stride, filter = i % a.y.channels, pixel = i / a.y.channels;
    const int image = pixel / a.y.width / a.y.height;
    double sum = 0;
    for (int tap = 0; tap < 9; ++tap) {
      const int row = pixel / a.y.width % a.y.height + tap / 3 - a.pad_top;
      const int column = pixel % a.y.width + tap % 3 - a.pad_left;
      if (row < 0 || column < 0 || row >= a.x.height || column >= a.x.width) continue;
      const bf16 *x = a.x.pixel(image, row, column), *w = a.w + (filter * 9 + tap) * a.x.channels;
      for (int c = 0; c < a.x.channels; ++c) sum += double(float(x[c])) * float(w[c]);
    }
    return double2{float(a.y.data[i]), sum};
  });
}

// Output rows `first` to `first + rows - 1` as a problem of their own, which sees only its halo.
static ConvArgs band(ConvArgs a, int first, int rows) {
  const int from = std::max(first - a.pad_top, 0);
  a.x.height = std::min(first + rows + 2 - a.pad_top, a.x.height) - from;
  a.x.data = a.x.pixel(0, from, 0);
  a.pad_top = std::max(a.pad_top - first, 0);
  a.y.data = a.y.pixel(0, first, 0);
  a.y.height = rows;
  return a;
}

static bool same_bits_in_bands(const ConvArgs& a, Images& y) {
  const uint64_t whole = digest(y).hash;
  const int cut = y.height * 3 / 7;
  y.poison();
  if (cut > 0) CHECK(launch_conv<Conv32Filters>(band(a, 0, cut), nullptr));
  CHECK(launch_conv<Conv64Filters>(band(a, cut, y.height - cut), nullptr));
  return digest(y).hash == whole;
}

static bool run(const ConvCase& c) {
  Images x(c.batch, c.height, c.width, c.channels), w(c.filters, 3, 3, c.channels);
  Images y(c.batch, c.out_height(), c.out_width(), c.filters);
  fill_normal(x, 1);
  fill_normal(w, 2, 1 / std::sqrt(9.f * c.channels));
  auto args = [&](int set) {
    return ConvArgs{x.view(set), y.view(set), w.view(set).data, c.batch, c.top, c.left};
  };
  CHECK(conv_forward(args(0), multiprocessors(), nullptr));
  const double error = conv_error(args(0), y.count() > 10000 ? 7 : 1);
  const bool passed = error < 2.5e-3 && digest(y).exact_cover && same_bits_in_bands(args(0), y);
  std::printf("%dx%dx%d, %d to %d  error %.1e", c.batch, c.height, c.width, c.channels, c.filters,
              error);
  return print_verdict(passed);
}

int main(int argc, char** argv) {
  Cases cases(argc, argv);
  for (const ConvCase& c : kCases) cases.add([&] { return run(c); });
  return cases.exit_status();
}

// Depthwise correlation of any size and stride, and its weight gradient. A thread takes 8 channels,
// and a block's pixels lie close together, so that most taps are served by the L1 cache.
//
// Order    An output adds its taps row by row, wherever it lies. The weight gradient adds fixed
//          slabs of pixels in order.
#include "kernels/conv/conv_cuda.cuh"

namespace ht::cuda {
namespace {

constexpr int kColumns = 8, kLanes = 16, kThreads = kColumns * kLanes;  // of channels, by pixels
constexpr int kBlockChannels = 8 * kColumns;

template <class T>
struct Eight {
  static constexpr int kSize = Pack<T>::kSize;
  Pack<T> packs[8 / kSize] = {};

  HT_DEVICE Eight(const std::byte* channels, int channel, bool inside) {
#pragma unroll
    for (int i = 0; i < 8; i += kSize)
      if (inside) packs[i / kSize] = Pack<T>::load(channels + (channel + i) * sizeof(T));
  }
  HT_DEVICE float operator[](int i) const { return packs[i / kSize][i % kSize]; }
};

constexpr int kRows = 4;  // outputs a thread, one above another

struct Args {
  Window window;
  Epilogue epilogue;
  Strided<4> w;
};

template <class T>
__global__ void __launch_bounds__(kThreads) depthwise(const Args a) {
  const Window& window = a.window;
  uint32_t block = blockIdx.x;
  const int channel =
      take_digit(block, ceil_div(a.epilogue.filters, kBlockChannels)) * kBlockChannels +
      threadIdx.x % kColumns * 8;
  const int column =
      take_digit(block, ceil_div(window.columns.value, kLanes)) * kLanes + threadIdx.x / kColumns;
  const int top = take_digit(block, ceil_div(window.rows.value, kRows)) * kRows, sample = block;
  if (channel >= a.epilogue.filters || column >= window.columns.value) return;

  const Pixel corner = window.corner({sample, top, column});
  float sums[kRows][8] = {};
#pragma unroll 1
  for (int r = 0; r < window.taps_h; ++r)
#pragma unroll 3
    for (int s = 0; s < window.taps_w; ++s) {
      const Eight<T> w(a.w.at(0, 0, r, s), channel, true);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int row = corner.row + r + i * window.stride_h;
        const Eight<T> x(window.x.at(sample, row, corner.column + s), channel,
                         window.holds(row, corner.column + s));
#pragma unroll
        for (int c = 0; c < 8; ++c) sums[i][c] = fmaf(x[c], w[c], sums[i][c]);
      }
    }
  float biases[8];
  a.epilogue.load_biases<T>(biases, sample, 0, channel);
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    if (top + i < window.rows.value)
      a.epilogue.store<T>({sample, top + i, column}, 0, channel, biases,
                          [&](int c) { return sums[i][c]; });
}

constexpr int kSlabPixels = 1024, kBlockTaps = 9;

struct GradientArgs {
  Window window;
  Strided<3> dy;
  float* slabs;
  int channels;
};

// A block takes one slab, and up to nine of the taps.
template <class T>
__global__ void __launch_bounds__(kThreads) depthwise_weight_gradient(const GradientArgs a) {
  __shared__ float by_lane[kBlockTaps][kLanes][kBlockChannels + 1];
  const Window& window = a.window;
  const int taps = window.taps_h * window.taps_w;
  uint32_t slab = blockIdx.x;
  const int first_tap = take_digit(slab, ceil_div(taps, kBlockTaps)) * kBlockTaps;
  const int first_channel = take_digit(slab, ceil_div(a.channels, kBlockChannels)) * kBlockChannels;
  const int lane = threadIdx.x / kColumns, own = threadIdx.x % kColumns * 8,
            channel = first_channel + own;
  const int end =
      channel < a.channels ? min(static_cast<int>(slab + 1) * kSlabPixels, window.pixels) : 0;

  float sums[kBlockTaps][8] = {};
#pragma unroll 1
  for (int pixel = slab * kSlabPixels + lane; pixel < end; pixel += kLanes) {
    const Pixel at = window.output(pixel), corner = window.corner(at);
    const Eight<T> dy(a.dy.at(at.sample, at.row, at.column), channel, true);
#pragma unroll
    for (int i = 0; i < kBlockTaps; ++i) {
      const int tap = first_tap + i, row = corner.row + tap / window.taps_w,
                column = corner.column + tap % window.taps_w;
      const Eight<T> x(window.x.at(at.sample, row, column), channel,
                       tap < taps && window.holds(row, column));
#pragma unroll
      for (int c = 0; c < 8; ++c) sums[i][c] = fmaf(x[c], dy[c], sums[i][c]);
    }
  }
#pragma unroll
  for (int i = 0; i < kBlockTaps * 8; ++i) by_lane[i / 8][lane][own + i % 8] = sums[i / 8][i % 8];
  __syncthreads();
  const int c = threadIdx.x % kBlockChannels;
#pragma unroll 1
  for (int i = threadIdx.x / kBlockChannels; i < min(kBlockTaps, taps - first_tap);
       i += kThreads / kBlockChannels) {
    float sum = 0;
    for (int each = 0; each < kLanes; ++each) sum += by_lane[i][each][c];
    if (first_channel + c < a.channels)
      a.slabs[(int64_t{slab} * taps + first_tap + i) * a.channels + first_channel + c] = sum;
  }
}

}  // namespace

void correlate_depthwise(Launcher& on, const Staged& op) {
  const auto& shape = op.y.shape;
  with_float(op.x.dtype, [&]<class T>(T) {
    on.launch(depthwise<T>,
              shape[0] * divide_up(shape[1], kRows) * divide_up(shape[2], kLanes) *
                  divide_up(shape[4], kBlockChannels),
              kThreads, {Window(op), Epilogue(op), op.w});
  });
}

View sum_depthwise_slabs(Launcher& on, const Staged& op) {
  const int64_t slabs = divide_up(op.pixels(), kSlabPixels), channels = op.x.shape[4];
  const View sums = on.scratch(
      DType::f32, std::array<int64_t, 6>{slabs, 1, 1, op.taps_h(), op.taps_w(), channels});
  with_float(op.x.dtype, [&]<class T>(T) {
    on.launch(depthwise_weight_gradient<T>,
              slabs * divide_up(channels, kBlockChannels) *
                  divide_up(op.taps_h() * op.taps_w(), kBlockTaps),
              kThreads,
              {Window(op), op.y, reinterpret_cast<float*>(sums.data),
               narrow(channels, "the channel count")});
  });
  return sums;
}

}  // namespace ht::cuda

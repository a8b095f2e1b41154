// Any correlation, as an implicit GEMM.
//
// Maths    y[pixel, k] = sum over (tap, c) of x[pixel + tap, c] * w[k, tap, c], in fp32.
// Tile     128 pixels, counted across rows and samples, by kFilters; 4 warps. A step takes 64 bytes
//          of a filter, across taps where channels are few, so 3 inputs cost what 8 do.
// Layout   Shared: 4 stages of gathered pixels and of filters.
// Order    Along the filter, at every position and in every configuration. No split over blocks.
#include "kernels/conv/conv_cuda.cuh"
#include "kernels/cuda/products.cuh"

namespace ht::cuda {
namespace {

constexpr int kThreads = 128, kPixels = 128, kStages = 4;
using Layout = Tile<4>;
constexpr int kPassRows = kThreads / Layout::kChunks;

template <int kFilters>
constexpr int kStageBytes = (kPixels + kFilters) * Layout::kPitch;

struct Args {
  Window window;
  Taps taps;
  Epilogue epilogue;
  const std::byte* w;
  int filters, groups;
};

// This thread's share of each step: one chunk of every 32nd pixel and filter.
template <int kFilters>
struct Copier {
  static constexpr int kPasses = kPixels / kPassRows;
  const Args& a;
  const std::byte *corners[kPasses], *filter;
  int tops[kPasses], lefts[kPasses];
  int index, filters_left;
  uint32_t target;

  HT_DEVICE Copier(const Args& args, int first_pixel, int group, int first_filter)
      : a(args), index(threadIdx.x % Layout::kChunks) {
    const int row = threadIdx.x / Layout::kChunks;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int pixel = first_pixel + row + i * kPassRows;
      const Pixel corner = a.window.corner(a.window.output(pixel));
      corners[i] = a.window.x.at(corner.sample, corner.row, corner.column, group);
      tops[i] = pixel < a.window.pixels ? corner.row : a.window.height;
      lefts[i] = corner.column;
    }
    const int own = first_filter + filter_in_row(row);
    filter = a.w + ((int64_t{group} * a.filters + own) * a.taps.chunks + index) * kVectorBytes;
    filters_left = a.filters - own;
    target = Layout::offset(row, index);
  }

  HT_DEVICE void operator()(uint32_t stage) {
    const bool is_real = index < a.taps.chunks;
    const Taps::Chunk tap = a.taps.locate(index, a.window);
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      copy16_or_zero_async(stage + target + i * kPassRows * Layout::kPitch, corners[i] + tap.offset,
                           is_real && a.window.holds(tops[i] + tap.row, lefts[i] + tap.column));
#pragma unroll
    for (int row = 0; row < kFilters; row += kPassRows)
      copy16_or_zero_async(
          stage + target + (kPixels + row) * Layout::kPitch,
          filter + uint64_t{static_cast<uint32_t>(a.taps.chunks)} * (row * kVectorBytes),
          is_real && row < filters_left);
    index += Layout::kChunks;
    filter += Layout::kChunks * kVectorBytes;
  }
};

template <class T, int kFilters>
__global__ void __launch_bounds__(kThreads, 2) conv_gathered(const __grid_constant__ Args a) {
  constexpr int kColumnWarps = kFilters > 32 ? 2 : 1;
  constexpr int M = kPixels / 16 * kColumnWarps / 4, N = kFilters / 8 / kColumnWarps;
  uint32_t block = blockIdx.x;
  const int first_filter = take_digit(block, ceil_div(a.filters, kFilters)) * kFilters;
  const int group = take_digit(block, a.groups), first_pixel = block * kPixels;
  const int warp = threadIdx.x / 32;
  const int warp_pixel = warp / kColumnWarps * 16 * M, warp_filter = warp % kColumnWarps * 8 * N;

  Copier<kFilters> copier(a, first_pixel, group, first_filter);
  Pipeline<kStages, kStageBytes<kFilters>, Copier<kFilters>> pipeline(copier);
  const Layout tile;
  float sums[M][N][4] = {}, earlier[M][N][4] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < a.taps.chunks; chunk += Layout::kChunks) {
    const uint32_t stage = pipeline.next();
    add_dot_products<T>(sums, WarpRows<Layout, M>(tile, stage + warp_pixel * Layout::kPitch),
                        stage + (kPixels + warp_filter) * Layout::kPitch);
    if (!kIsHalf<T> && (chunk + Layout::kChunks) % (kShortSum / 4) == 0) move_sums(sums, earlier);
  }
  if constexpr (!kIsHalf<T>) move_sums(earlier, sums);

  for_each_row<M>([&](int m, int h) {
    const int pixel = first_pixel + warp_pixel + row_in_warp(m, h);
    const Pixel at = a.window.output(pixel);
#pragma unroll
    for (int n = 0; n < N; n += 4) {
      const int filter = first_filter + warp_filter + 8 * n + lane_id() % 4 * 8;
      if (pixel >= a.window.pixels || filter >= a.filters) continue;
      float biases[8];
      a.epilogue.load_biases<T>(biases, at.sample, group, filter);
      a.epilogue.store<T>(at, group, filter, biases,
                          [&](int i) { return sums[m][n + i / 2][2 * h + i % 2]; });
    }
  });
}

}  // namespace

void correlate_gathered(Launcher& on, const Staged& op) {
  const Args args{Window(op),
                  Taps(op),
                  Epilogue(op),
                  op.w.data,
                  static_cast<int>(op.outputs()),
                  static_cast<int>(op.groups())};
  const auto blocks = [&](int filters) {
    return op.groups() * ceil_div(args.window.pixels, kPixels) * ceil_div(args.filters, filters);
  };
  with_products(op.x.dtype, on.gpu(), [&]<class T>(T) {
    // The choice may depend on the batch and the device, because it changes no bit.
    constexpr int kWide = kIsHalf<T> ? 128 : 64;
    if (args.filters > kWide / 2 && blocks(kWide) >= on.gpu().multiprocessors)
      on.launch(conv_gathered<T, kWide>, blocks(kWide), kThreads, args,
                kStages * kStageBytes<kWide>);
    else
      on.launch(conv_gathered<T, 32>, blocks(32), kThreads, args, kStages * kStageBytes<32>);
  });
}

}  // namespace ht::cuda

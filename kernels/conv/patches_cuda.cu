// 3x3 stride-1 correlation in half precision.
//
// Maths    Implicit GEMM: y[pixel, k] = sum over (tap, c) of x[pixel + tap, c] * w[k, tap, c].
// Tile     16x16 pixels a block; 4 warps, each kWarpRows rows of 16 pixels by 32 filters. A step
//          takes 32 channels, and all nine taps read one 18x18 patch. A patch row, once in
//          registers, serves the three taps above one another.
// Layout   Shared: 2 stages of patch, and 3 of weights, one for each column of taps.
// Order    32-channel step, tap column, 16-channel half, tap row: the same at every position and in
//          both configurations, so a banded image matches the whole bit for bit. No split over C.
#include "kernels/conv/conv_cuda.cuh"
#include "kernels/cuda/tile.cuh"

namespace ht::cuda {
namespace {

constexpr int kThreads = 128, kSide = 16, kPatchSide = kSide + 2, kChannels = 32;
using Layout = Tile<kChannels / 8>;
constexpr int kPassRows = kThreads / Layout::kChunks;  // pixels or filters that one pass copies
constexpr int kPatchPixels = kPatchSide * kPatchSide;
constexpr int kPatchRowBytes = kPatchSide * Layout::kPitch,
              kPatchBytes = kPatchSide * kPatchRowBytes;

template <int Filters>
struct Config {
  static constexpr int kFilters = Filters, kWarpRows = Filters / 8,
                       kBlocksPerSm = Filters == 64 ? 2 : 3;
  static constexpr int kTapBytes = kFilters * Layout::kPitch;
  static constexpr int kSharedBytes = 2 * kPatchBytes + 9 * kTapBytes;
  static_assert(kSide / kWarpRows * kFilters == kThreads && kSharedBytes <= kSharedLimit);
};

struct Args {
  Window window;
  Epilogue epilogue;
  const std::byte* w;
  int channels, filters;
};

// This thread's share of the patch. Padding is decided once, here, and not in the main loop.
struct PatchCopier {
  static constexpr int kPasses = ceil_div(kPatchPixels, kPassRows);
  const std::byte* origin;
  int channels_left;
  uint32_t source[kPasses], target[kPasses];  // byte offsets; the top bit of `source` means padding

  HT_DEVICE PatchCopier(const Args& a, const Pixel& corner) {
    const int chunk = threadIdx.x % Layout::kChunks;
    const int row_step = a.window.x.steps[1], pixel_step = a.window.x.steps[2];
    origin = a.window.x.at(corner.sample, corner.row, corner.column) + kVectorBytes * chunk;
    channels_left = a.channels - 8 * chunk;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int row = pixel(i) / kPatchSide, column = pixel(i) % kPatchSide;
      source[i] = a.window.holds(corner.row + row, corner.column + column)
                      ? row * row_step + column * pixel_step
                      : -1;
      target[i] = row * kPatchRowBytes + Layout::offset(column, chunk);
      make_opaque(source[i]);
      make_opaque(target[i]);
    }
  }

  static HT_DEVICE int pixel(int pass) { return threadIdx.x / Layout::kChunks + pass * kPassRows; }

  HT_DEVICE void copy_half(uint32_t patch, int channel, int half) const {
    const std::byte* base = origin + 2 * channel;
    make_opaque(base);
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      if (2 * i / kPasses == half && (i + 1 < kPasses || pixel(i) < kPatchPixels))
        copy16_or_zero_async(patch + target[i], base + source[i],
                             channel < channels_left && static_cast<int>(source[i]) >= 0);
  }
};

template <class C>
struct WeightCopier {
  const std::byte* origin;
  int channels, channels_left, filters_left;
  uint32_t target;

  HT_DEVICE WeightCopier(const Args& a, int first_filter) : channels(a.channels) {
    const int row = threadIdx.x / Layout::kChunks, chunk = threadIdx.x % Layout::kChunks;
    const int filter = first_filter + filter_in_row(row);
    origin = a.w + int64_t{filter} * 18 * channels + kVectorBytes * chunk;
    channels_left = channels - 8 * chunk;
    filters_left = a.filters - filter;
    target = Layout::offset(row, chunk);
  }

  HT_DEVICE void copy_column(uint32_t weights, int channel, int column) const {
    const std::byte* base = origin + 2 * (channel + column * channels);
    make_opaque(base);
#pragma unroll
    for (int filter = 0; filter < C::kFilters; filter += kPassRows)
#pragma unroll
      for (int row = 0; row < 3; ++row)
        copy16_or_zero_async(
            weights + (3 * column + row) * C::kTapBytes + filter * Layout::kPitch + target,
            base + uint64_t{static_cast<uint32_t>(channels)} * (2 * (9 * filter + 3 * row)),
            channel < channels_left && filter < filters_left);
  }
};

// sums[row] += pixels[row] * (16 channels, from `chunk` on, of the 32 filters at `tap`).
template <class T, int kRows>
HT_DEVICE void add_tap(const Layout& tile, float (&sums)[kRows][4][4], const uint32_t (*pixels)[4],
                       uint32_t tap, int chunk) {
#pragma unroll
  for (int n = 0; n < 4; n += 2) {
    uint32_t b[4];
    load_matrices4(b, tap + Layout::moved(tile.across_first, 8 * n, chunk));
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      mma<T>(sums[row][n], pixels[row], b);
      mma<T>(sums[row][n + 1], pixels[row], b + 2);
    }
  }
}

template <class T, int kRows>
HT_DEVICE void store_pixels(const Args& a, const Pixel& first, int filter,
                            const float (&sums)[kRows][4][4]) {
  if (filter >= a.filters) return;
  float biases[8];
  a.epilogue.load_biases<T>(biases, first.sample, 0, filter);
#pragma unroll
  for (int i = 0; i < 2 * kRows; ++i) {
    const int row = i / 2, half = i % 2;
    const Pixel at{first.sample, first.row + row, first.column + 8 * half + lane_id() / 4};
    if (at.row < a.window.rows.value && at.column < a.window.columns.value)
      a.epilogue.store<T>(at, 0, filter, biases,
                          [&](int k) { return sums[row][k / 2][2 * half + k % 2]; });
  }
}

template <class T, int kFilters, class C = Config<kFilters>>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerSm) conv_patches(const Args a) {
  constexpr int kRows = C::kWarpRows, kRowWarps = kSide / kRows;
  uint32_t block = blockIdx.x;
  const int first_filter = take_digit(block, ceil_div(a.filters, kFilters)) * kFilters;
  const int left = take_digit(block, ceil_div(a.window.columns.value, kSide)) * kSide;
  const int top = take_digit(block, ceil_div(a.window.rows.value, kSide)) * kSide, sample = block;
  const int warp = threadIdx.x / 32;
  const int warp_row = warp % kRowWarps * kRows, warp_filter = warp / kRowWarps * 32;
  const uint32_t patches = dynamic_shared_base(), weights = patches + 2 * kPatchBytes;

  const PatchCopier x(a, a.window.corner({sample, top, left}));
  const WeightCopier<C> w(a, first_filter);
  x.copy_half(patches, 0, 0);
  x.copy_half(patches, 0, 1);
  w.copy_column(weights, 0, 0);
  commit_copies();
  w.copy_column(weights, 0, 1);
  commit_copies();

  const Layout tile;
  float sums[kRows][4][4] = {};
#pragma unroll 1
  for (int channel = 0, stage = 0; channel < a.channels; channel += kChannels, stage ^= 1) {
    const uint32_t patch = patches + stage * kPatchBytes + warp_row * kPatchRowBytes;
#pragma unroll
    for (int column = 0; column < 3; ++column) {
      // Weights run two columns ahead. The next patch travels with the first two of those copies.
      const auto copy_ahead = [&] {
        w.copy_column(weights, channel + (column + 2) / 3 * kChannels, (column + 2) % 3);
        if (column < 2)
          x.copy_half(patches + (stage ^ 1) * kPatchBytes, channel + kChannels, column);
        commit_copies();
      };
      wait_copies<1>();
      __syncthreads();
      const uint32_t taps = weights + 3 * column * C::kTapBytes + warp_filter * Layout::kPitch;
      const uint32_t lane_pixel = Layout::offset(lane_id() % 16 + column, lane_id() / 16);
#pragma unroll
      for (int chunk = 0; chunk < Layout::kChunks; chunk += 2) {
        uint32_t pixels[kRows + 2][4];
#pragma unroll
        for (int tap = 0; tap < 3; ++tap) {
#pragma unroll
          for (int row = tap == 0 ? 0 : kRows + tap - 1; row < kRows + tap; ++row)
            load_matrices4(pixels[row],
                           patch + row * kPatchRowBytes + Layout::moved(lane_pixel, 0, chunk));
          add_tap<T>(tile, sums, pixels + tap, taps + tap * C::kTapBytes, chunk);
          if (chunk == 0 && tap == 0) copy_ahead();  // here, so that they issue under the products
        }
      }
    }
  }
  store_pixels<T>(a, {sample, top + warp_row, left}, first_filter + warp_filter + lane_id() % 4 * 8,
                  sums);
  wait_copies<0>();  // the zeros written past the last step
}

bool patch_offsets_fit(int64_t row_stride, int64_t pixel_stride) {
  return 2 * kPatchSide * (row_stride + pixel_stride) <= INT32_MAX;
}

}  // namespace

// From the layer and the width alone, which all bands and layouts share.
bool suits_patches(const Staged& op) {
  const int64_t channels = op.x.shape[4];
  return op.x.dtype != DType::f32 && op.groups() == 1 && op.taps_h() == 3 && op.taps_w() == 3 &&
         op.stride_h == 1 && op.stride_w == 1 && channels >= kChannels &&
         op.y.shape[2] > kSide / 2 && patch_offsets_fit(op.x.shape[2] * channels, channels);
}

void correlate_patches(Launcher& on, const Staged& given) {
  Staged op = given;
  if (!patch_offsets_fit(op.x.strides[1], op.x.strides[2])) op.x = readable(on, op.x, Need::dense);
  const Args args{Window(op), Epilogue(op), op.w.data, static_cast<int>(op.x.shape[4]),
                  static_cast<int>(op.outputs())};
  const auto blocks = [&](int filters) {
    return op.y.shape[0] * divide_up(op.y.shape[1], kSide) * divide_up(op.y.shape[2], kSide) *
           divide_up(args.filters, filters);
  };
  with_half(op.x.dtype, [&]<class T>(T) {
    // The choice may depend on the batch and the device, because it changes no bit.
    if (args.filters > 32 && blocks(64) >= 4 * on.gpu().multiprocessors)
      on.launch(conv_patches<T, 64>, blocks(64), kThreads, args, Config<64>::kSharedBytes);
    else
      on.launch(conv_patches<T, 32>, blocks(32), kThreads, args, Config<32>::kSharedBytes);
  });
}

}  // namespace ht::cuda

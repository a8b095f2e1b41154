// Depthwise 3x3 and 5x5 correlation of stride 1 in half precision, and its weight gradient.
//
// Tile     8x16 pixels by 128 channels a block. A warp spans the channels, four a thread; it takes
//          four columns and walks down them, widening each input once for all of its taps.
// Layout   Shared: the patch of x, and for the weight gradient the tile of dy. No swizzle: a warp
//          reads 256 consecutive bytes.
// Order    An output adds its biases, then its taps row by row, wherever it lies. The weight
//          gradient adds fixed strips of 64x16 pixels in order.
#include "kernels/conv/conv_cuda.cuh"
#include "kernels/cuda/ptx.cuh"

namespace ht::cuda {
namespace {

constexpr int kRows = 8, kColumns = 16, kChannels = 128, kOwnColumns = 4, kStripRows = 64;
constexpr int kWarps = kColumns / kOwnColumns, kThreads = 32 * kWarps, kPixelBytes = 2 * kChannels;
constexpr int kTileBytes = kRows * kColumns * kPixelBytes;

template <int K>
constexpr int kPatchBytes = (kRows + K - 1) * (kColumns + K - 1) * kPixelBytes;

template <class T>
struct Four {
  uint2 pairs;

  static HT_DEVICE Four at(const std::byte* address) {
    return {*reinterpret_cast<const uint2*>(address)};
  }
  HT_DEVICE float operator[](int i) const { return widen<T>(i < 2 ? pairs.x : pairs.y, i % 2); }
};

// A block's place, and this thread's within it.
struct Place {
  int first_channel, left, top, sample;

  HT_DEVICE Place(const Window& window, int channels, int rows) {
    uint32_t block = blockIdx.x;
    first_channel = take_digit(block, ceil_div(channels, kChannels)) * kChannels;
    left = take_digit(block, ceil_div(window.columns.value, kColumns)) * kColumns;
    top = take_digit(block, ceil_div(window.rows.value, rows)) * rows;
    sample = block;
  }

  static HT_DEVICE int own_column() { return threadIdx.x / 32 * kOwnColumns; }
  static HT_DEVICE int own_offset() { return own_column() * kPixelBytes + 8 * lane_id(); }
};

struct Image {
  Strided<4> view;
  int height, width, channels;

  // Starts to copy kHeight x kWidth pixels, with zeros for whatever lies outside.
  template <int kHeight, int kWidth>
  HT_DEVICE void stage(uint32_t to, const Pixel& corner, int first_channel) const {
    constexpr int kChunks = kPixelBytes / kVectorBytes;
    const int chunk = threadIdx.x % kChunks, channel = first_channel + 8 * chunk;
#pragma unroll 1
    for (int column = threadIdx.x / kChunks; column < kWidth; column += kThreads / kChunks) {
      const bool is_real =
          channel < channels && static_cast<unsigned>(corner.column + column) < width;
      const unsigned rows = is_real ? height : 0;
      const std::byte* from =
          view.at(corner.sample, corner.row, corner.column + column) + 2 * channel;
#pragma unroll
      for (int row = 0; row < kHeight; ++row, from += view.steps[1])
        copy16_or_zero_async(to + (row * kWidth + column) * kPixelBytes + chunk * kVectorBytes,
                             from, static_cast<unsigned>(corner.row + row) < rows);
    }
  }
};

HT_DEVICE void await_staging() {
  commit_copies();
  wait_copies<0>();
  __syncthreads();
}

// Calls visit(output row, output column, tap, channel, x) for each product that this thread makes
// of a row of the patch.
template <class T, int K, class Visit>
HT_DEVICE void for_each_product(int patch_row, Visit visit) {
  const std::byte* row =
      dynamic_shared() + Place::own_offset() + patch_row * (kColumns + K - 1) * kPixelBytes;
#pragma unroll
  for (int column = 0; column < kOwnColumns + K - 1; ++column) {
    const auto x = Four<T>::at(row + column * kPixelBytes);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = x[i];
#pragma unroll
      for (int tap = 0; tap < K * K; ++tap)
        if (const int p = patch_row - tap / K, q = column - tap % K;
            p >= 0 && p < kRows && q >= 0 && q < kOwnColumns)
          visit(p, q, tap, i, value);
    }
  }
}

struct Args {
  Window window;
  Image x;
  Epilogue epilogue;
  const std::byte* w;
};

template <class T, int K>
__global__ void __launch_bounds__(kThreads, K == 3 ? 4 : 2) depthwise_tiles(const Args a) {
  const Place place(a.window, a.x.channels, kRows);
  a.x.stage<kRows + K - 1, kColumns + K - 1>(dynamic_shared_base(),
                                             a.window.corner({place.sample, place.top, place.left}),
                                             place.first_channel);

  // The weights arrive while the patch does.
  const int own_channel = place.first_channel + 4 * lane_id(),
            channel = min(own_channel, a.x.channels - 4);
  float taps[K * K][4], eight[8], biases[4];
#pragma unroll
  for (int tap = 0; tap < K * K; ++tap) {
    const auto w = Four<T>::at(a.w + 2 * (int64_t{tap} * a.x.channels + channel));
#pragma unroll
    for (int i = 0; i < 4; ++i) taps[tap][i] = w[i];
  }
  a.epilogue.load_biases<T>(eight, place.sample, 0, channel / 8 * 8);
#pragma unroll
  for (int i = 0; i < 4; ++i) biases[i] = channel % 8 == 0 ? eight[i] : eight[4 + i];
  await_staging();
  if (own_channel != channel) return;

  const int left = place.left + Place::own_column(), columns = a.window.columns.value - left;
  const Strided<4>&y = a.epilogue.y, &residual = a.epilogue.residual;
  std::byte* out = y.at(place.sample, place.top, left) + 2 * channel;
  float sums[K][kOwnColumns][4];  // K rows are under way, and take turns
#pragma unroll
  for (int row = 0; row < kRows + K - 1; ++row) {
    for_each_product<T, K>(row, [&](int p, int q, int tap, int i, float x) {
      sums[p % K][q][i] = fmaf(x, taps[tap][i], tap == 0 ? biases[i] : sums[p % K][q][i]);
    });
    const int done = row - (K - 1);
    if (done < 0) continue;
    if (place.top + done >= a.window.rows.value) return;
    auto& values = sums[done % K];
    if (residual) {
#pragma unroll
      for (int q = 0; q < kOwnColumns; ++q) {
        if (q >= columns) continue;
        const auto added =
            Four<T>::at(residual.at(place.sample, place.top + done, left + q) + 2 * channel);
#pragma unroll
        for (int i = 0; i < 4; ++i) values[q][i] += added[i];
      }
    }
#pragma unroll
    for (int q = 0; q < kOwnColumns; ++q)
      if (q < columns)
        *reinterpret_cast<uint2*>(out + q * y.steps[2]) = {
            round_pair<T>(values[q][0], values[q][1]), round_pair<T>(values[q][2], values[q][3])};
    out += y.steps[1];
  }
}

struct GradientArgs {
  Window window;
  Image x, dy;
  float* slabs;
};

template <class T, int K>
__global__ void __launch_bounds__(kThreads, 2)
    depthwise_tiles_weight_gradient(const GradientArgs a) {
  const Place place(a.window, a.x.channels, kStripRows);
  const uint32_t shared = dynamic_shared_base();
  float sums[K * K][4] = {};
#pragma unroll 1
  for (int top = place.top; top < min(place.top + kStripRows, a.dy.height); top += kRows) {
    const Pixel first{place.sample, top, place.left};
    a.x.stage<kRows + K - 1, kColumns + K - 1>(shared, a.window.corner(first), place.first_channel);
    a.dy.stage<kRows, kColumns>(shared + kPatchBytes<K>, first, place.first_channel);
    await_staging();
    const std::byte* tile = dynamic_shared() + kPatchBytes<K> + Place::own_offset();
    float dy[K][kOwnColumns][4];
#pragma unroll
    for (int row = 0; row < kRows + K - 1; ++row) {
#pragma unroll
      for (int i = 0; i < 4 * kOwnColumns; ++i)
        if (row < kRows)
          dy[row % K][i / 4][i % 4] =
              Four<T>::at(tile + (row * kColumns + i / 4) * kPixelBytes)[i % 4];
      for_each_product<T, K>(row, [&](int p, int q, int tap, int i, float x) {
        sums[tap][i] = fmaf(x, dy[p % K][q][i], sums[tap][i]);
      });
    }
    __syncthreads();
  }

  static_assert(kThreads == kChannels &&
                kWarps * K * K * kChannels * sizeof(float) <= kPatchBytes<K>);
  auto* by_warp = reinterpret_cast<float(*)[K * K][kChannels]>(dynamic_shared());
#pragma unroll
  for (int tap = 0; tap < K * K; ++tap)
    Pack<float>::round(sums[tap]).store(
        reinterpret_cast<std::byte*>(&by_warp[threadIdx.x / 32][tap][4 * lane_id()]));
  __syncthreads();
  const int channel = place.first_channel + threadIdx.x;
  if (channel >= a.x.channels) return;
  const int64_t slab = blockIdx.x / ceil_div(a.x.channels, kChannels);
#pragma unroll 1
  for (int tap = 0; tap < K * K; ++tap) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += by_warp[warp][tap][threadIdx.x];
    a.slabs[(slab * K * K + tap) * a.x.channels + channel] = sum;
  }
}

// Without the rows that no output sees: a tile's spare outputs would meet them, and they may be
// NaN.
Image input_of(const Staged& op) {
  const int64_t seen = op.y.shape[1] - op.pad_top + op.taps_h() - 1;
  return {op.x, static_cast<int>(std::clamp<int64_t>(seen, 0, op.x.shape[1])),
          static_cast<int>(op.x.shape[2]), narrow(op.x.shape[4], "the channel count")};
}

int64_t tiles_of(const Staged& op, int rows) {
  return op.y.shape[0] * divide_up(op.y.shape[1], rows) * divide_up(op.y.shape[2], kColumns);
}

// Calls body(T{}, the kernel's size as a constant).
template <class Body>
void with_instance(const Staged& op, const Body& body) {
  with_half(op.x.dtype, [&](auto half) {
    op.taps_h() == 3 ? body(half, std::integral_constant<int, 3>{})
                     : body(half, std::integral_constant<int, 5>{});
  });
}

}  // namespace

bool suits_depthwise_tiles(const Staged& op) {
  return op.x.dtype != DType::f32 && op.stride_h == 1 && op.stride_w == 1 &&
         op.taps_h() == op.taps_w() && (op.taps_h() == 3 || op.taps_h() == 5);
}

void correlate_depthwise_tiles(Launcher& on, const Staged& op) {
  const Args args{Window(op), input_of(op), Epilogue(op), op.w.data};
  with_instance(op, [&]<class T, int K>(T, std::integral_constant<int, K>) {
    on.launch(depthwise_tiles<T, K>, tiles_of(op, kRows) * divide_up(args.x.channels, kChannels),
              kThreads, args, kPatchBytes<K>);
  });
}

View sum_depthwise_tiles(Launcher& on, const Staged& op) {
  const Window window(op);
  const Image x = input_of(op), dy{op.y, static_cast<int>(op.y.shape[1]),
                                   static_cast<int>(op.y.shape[2]), x.channels};
  const int64_t strips = tiles_of(op, kStripRows);
  const View sums = on.scratch(
      DType::f32, std::array<int64_t, 6>{strips, 1, 1, op.taps_h(), op.taps_w(), x.channels});
  with_instance(op, [&]<class T, int K>(T, std::integral_constant<int, K>) {
    on.launch(depthwise_tiles_weight_gradient<T, K>, strips * divide_up(x.channels, kChannels),
              kThreads, {window, x, dy, reinterpret_cast<float*>(sums.data)},
              kPatchBytes<K> + kTileBytes);
  });
  return sums;
}

}  // namespace ht::cuda

// Sums and losses. Every order follows from a sample's shape alone.
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/many.cuh"
#include "kernels/cuda/staging.hpp"
#include "kernels/cuda/work.hpp"
#include "kernels/reduce/reduce.hpp"

namespace ht::cuda {
namespace {

constexpr int kThreads = 256;

// A block sums kSlabPixels pixels of kColumns vectors of channels.
constexpr int kColumns = 8, kLanes = kThreads / kColumns, kSlabPixels = 16 * kLanes;

struct SlabArgs {
  Strided<3> x;  // [N, pixels, C]
  float* sums;   // [N, slabs, C]
  int pixels, channels;
};

template <class T>
__global__ void __launch_bounds__(kThreads) sum_slabs(const SlabArgs a) {
  constexpr int kSize = Pack<T>::kSize, kChannels = kColumns * kSize, kDepth = 8;
  __shared__ float by_lane[kLanes][kChannels + 1];
  uint32_t block = blockIdx.x;
  const int first_channel = take_digit(block, ceil_div(a.channels, kChannels)) * kChannels;
  const int64_t slab = block;
  const int first = take_digit(block, ceil_div(a.pixels, kSlabPixels)) * kSlabPixels;
  const int lane = threadIdx.x / kColumns, own = threadIdx.x % kColumns * kSize;
  const int end = first_channel + own < a.channels ? min(a.pixels, first + kSlabPixels) : 0;
  float sums[kSize] = {};
#pragma unroll 1
  for (int pixel = first + lane; pixel < end; pixel += kDepth * kLanes) {
    Pack<T> held[kDepth] = {};
#pragma unroll
    for (int u = 0; u < kDepth; ++u)
      if (pixel + u * kLanes < end)
        held[u] = Pack<T>::load(a.x.at(block, pixel + u * kLanes, first_channel + own));
#pragma unroll
    for (int i = 0; i < kDepth * kSize; ++i) sums[i % kSize] += held[i / kSize][i % kSize];
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) by_lane[lane][own + i] = sums[i];
  __syncthreads();
  if (threadIdx.x >= min(kChannels, a.channels - first_channel)) return;
  float sum = 0;
  for (int each = 0; each < kLanes; ++each) sum += by_lane[each][threadIdx.x];
  a.sums[slab * a.channels + first_channel + threadIdx.x] = sum;
}

struct RowsArgs {
  Strided<3> from;   // [samples, rows, C] in fp32
  Strided<2> to[2];  // [samples, C], each optional
  int rows, channels;
};

// A block sums the rows of one sample, for 32 channels.
__global__ void __launch_bounds__(kThreads) sum_rows(const RowsArgs a) {
  constexpr int kWarps = kThreads / 32;
  __shared__ float by_warp[kWarps][32];
  uint32_t sample = blockIdx.x;
  const int channel = take_digit(sample, ceil_div(a.channels, 32)) * 32 + lane_id();
  float sum = 0;
#pragma unroll 4
  for (int row = threadIdx.x / 32; row < a.rows && channel < a.channels; row += kWarps)
    sum += a.from.element<float>(sample, row, channel);
  by_warp[threadIdx.x / 32][lane_id()] = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || channel >= a.channels) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += by_warp[warp][lane_id()];
  for (const Strided<2>& to : a.to)
    if (to) to.set(sum, sample, channel);
}

void run(Launcher& on, const ChannelSums& op) {
  const auto [samples, height, width, channels, _1, _2] = op.x.shape;
  if (channels == 0) return;
  const bool rows_follow = height == 1 || op.x.strides[1] == width * op.x.strides[2];
  const View x = readable(on, op.x, rows_follow ? Need::rows : Need::dense);
  const int pixels = narrow(height * width, "a sample's pixel count");
  const int padded = narrow(x.shape[3], "the channel count");
  const int slabs = ceil_div(pixels, kSlabPixels);
  const View by_slab = on.scratch(DType::f32, std::array<int64_t, 3>{samples, slabs, padded});
  const View by_sample = on.scratch(DType::f32, std::array<int64_t, 2>{samples, padded});

  const Work work(on, "sums", bytes_held(x) + 2 * bytes_held(by_slab));
  SlabArgs args{x, reinterpret_cast<float*>(by_slab.data), pixels, padded};
  args.x.steps[1] = args.x.steps[2];
  args.x.steps[2] = size_of(x.dtype);
  with_float(x.dtype, [&]<class T>(T) {
    on.launch(sum_slabs<T>, samples * slabs * ceil_div(padded, kColumns * Pack<T>::kSize), kThreads,
              args);
  });

  const auto with_leading_one = [](auto strided) {
    std::shift_right(std::begin(strided.steps), std::end(strided.steps), 1);
    return strided;
  };
  const int blocks = ceil_div(channels, 32);
  const Strided<2> total = with_leading_one(Strided<2>(op.total));
  const bool is_one_pass = samples == 1 && !op.per_sample;
  on.launch(sum_rows, samples * blocks, kThreads,
            {by_slab,
             {is_one_pass ? total : by_sample, op.per_sample},
             slabs,
             static_cast<int>(channels)});
  if (op.total && !is_one_pass)
    on.launch(sum_rows, blocks, kThreads,
              {with_leading_one(Strided<3>(by_sample)),
               {total},
               narrow(samples, "the batch"),
               static_cast<int>(channels)});
}

struct LossArgs {
  Strided<2> prediction, target, gradient;
  RunAccess<4> prediction_access, target_access, gradient_access;
  Strided<1> losses;
  int64_t length;
  float slope;
};

// A block takes a sample.
__global__ void __launch_bounds__(1024) mse_loss(const LossArgs a) {
  __shared__ double warps[32];
  const uint32_t n = blockIdx.x;
  double sum = 0;
#pragma unroll 1
  for (int64_t i = 4 * threadIdx.x; i < a.length; i += 4 * blockDim.x) {
    const int count = min(a.length - i, int64_t{4});
    const auto prediction = a.prediction_access.fetch(a.prediction.at(n, i), count);
    const auto target = a.target_access.fetch(a.target.at(n, i), count);
    float difference[4], subtracted[4], squares = 0;
    a.prediction_access.widen(prediction, difference);
    a.target_access.widen(target, subtracted);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      difference[j] -= subtracted[j];
      squares = fmaf(difference[j], difference[j], squares);
      difference[j] *= a.slope;
    }
    sum += squares;
    if (a.gradient) a.gradient_access.put(a.gradient.at(n, i), count, difference);
  }
  sum = block_sum(sum, warps);
  if (threadIdx.x == 0) a.losses.set(sum / a.length, n);
}

void run(Launcher& on, const MseLoss& op) {
  const int64_t length = op.prediction.shape[1];
  on.launch(mse_loss, op.prediction.shape[0],
            std::min<int64_t>(round_up(divide_up(length, 4), 32), 1024),
            {op.prediction, op.target, op.dprediction, op.prediction, op.target, op.dprediction,
             op.losses, length, static_cast<float>(2.0 / length)});
}

struct SquaresArgs {
  int block;
  Many<BlockSquares::Array> parts;
};

__global__ void __launch_bounds__(kThreads) sum_squares(const __grid_constant__ SquaresArgs a) {
  __shared__ float warps[32];
  int64_t block;
  const BlockSquares::Array& part = a.parts.find(block);
  const auto* values = reinterpret_cast<const std::byte*>(part.values + block * a.block);
  const int count = min(part.count - block * a.block, int64_t{a.block});
  const bool aligned = reinterpret_cast<uintptr_t>(values) % kVectorBytes == 0;
  float sum = 0;
#pragma unroll 4
  for (int i = 4 * threadIdx.x; i < count; i += 4 * kThreads) {
    const std::byte* at = values + i * sizeof(float);
    const auto four = aligned && i + 4 <= count ? Pack<float>::load(at)
                                                : Pack<float>::gather(at, sizeof(float), count - i);
#pragma unroll
    for (int j = 0; j < 4; ++j) sum = fmaf(four[j], four[j], sum);
  }
  sum = block_sum(sum, warps);
  if (threadIdx.x == 0) part.sums[block] = sum;
}

struct RootArgs {
  const float* sums;
  int64_t count;
  Strided<1> scale, norm;
};

__global__ void __launch_bounds__(1024) take_root(const RootArgs a) {
  __shared__ double warps[32];
  double sum = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < a.count; i += blockDim.x) sum += a.sums[i];
  sum = block_sum(sum, warps);
  if (threadIdx.x == 0) a.norm.set(sqrt(sum) * (a.scale ? fabsf(a.scale.get()) : 1));
}

void run(Launcher& on, const BlockSquares& op) {
  int64_t count = 0;
  for (const BlockSquares::Array& array : op.arrays) count += array.count;
  const Work work(on, "optimizer", count * sizeof(float));
  SquaresArgs args{static_cast<int>(op.block)};
  for (const BlockSquares::Array& array : op.arrays) {
    if (array.count > 0) args.parts.add(array, divide_up(array.count, op.block));
    if (!args.parts.is_full() && &array != &op.arrays.back()) continue;
    on.launch(sum_squares, args.parts.blocks, kThreads, args);
    args.parts.count = args.parts.blocks = 0;
  }
}

void run(Launcher& on, const Root& op) {
  on.launch(take_root, 1, 1024, {op.sums, op.count, op.scale, op.norm});
}

HT_RUN_ON_GPU(ChannelSums);
HT_RUN_ON_GPU(MseLoss);
HT_RUN_ON_GPU(BlockSquares);
HT_RUN_ON_GPU(Root);

}  // namespace
}  // namespace ht::cuda

// What GroupNorm's two passes share on a GPU.
//
// Tile     A block covers consecutive pixels with all their channels. A thread keeps one 16-byte
//          column of channels and takes every `lanes`-th pixel, so a block reads one contiguous
//          run.
// Order    A partial sum belongs to one row of the image. Its order follows from the width,
//          channels and groups, and a merge's from the height, so neither the batch nor the cut
//          into bands changes a bit.
// Layout   With kAligned, an access is one instruction. Without, the same arithmetic is done on
//          elements moved one by one, so that any strides need no workspace.
#pragma once

#include "kernels/cuda/access.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/group_norm/group_norm.hpp"

namespace ht::cuda {

// Blocks have up to 320 threads unless one pixel needs more. The bound keeps two of them on an SM.
constexpr int kBlockThreads = 320, kMostThreads = 2 * kBlockThreads;
constexpr int kMostChannels = 8192;  // their sums must fit in shared memory
constexpr int kApplyDepth = 4;       // pixels a thread; one round of loads is fastest

struct Geometry {
  int height, width, channels, groups;
  Divisor group_width;
  int padded;          // channels, in whole vectors
  int columns, lanes;  // a block's threads: vectors of a pixel, by pixels side by side

  Geometry(const View& x, int64_t group_count)
      : height(narrow(x.shape[1], "x's height")),
        width(narrow(x.shape[2], "x's width")),
        channels(x.shape[3]),
        groups(group_count) {
    if (x.shape[3] > kMostChannels)
      fail(HT_UNSUPPORTED, "x has ", x.shape[3], " channels, but the limit on a GPU is ",
           kMostChannels, "; normalise some of the groups at a time");
    group_width = channels / groups;
    const int size = kVectorBytes / size_of(x.dtype), vectors = ceil_div(channels, size);
    padded = vectors * size;
    columns = ceil_div(vectors, ceil_div(vectors, kMostThreads));
    for (lanes = 1; 2 * lanes * columns <= kBlockThreads && lanes < width;) lanes *= 2;
  }

  int threads() const { return round_up(columns * lanes, 32); }
  int sums_bytes() const { return lanes * padded * sizeof(float2); }
  HT_BOTH int row_chunks() const { return ceil_div(width, kApplyDepth * lanes); }

  // For the steps that sum nothing: one long row, if all the images allow it.
  Geometry flattened(std::initializer_list<View> images) const {
    Geometry flat = *this;
    const auto allows = [&](const View& v) { return !v || v.strides[1] == width * v.strides[2]; };
    if (!std::ranges::all_of(images, allows) || int64_t{height} * width > 1 << 30) return flat;
    flat.width *= height;
    flat.height = 1;
    while (2 * flat.lanes * columns <= kBlockThreads) flat.lanes *= 2;
    return flat;
  }

  // Calls body(channel) for this thread's columns: one, unless there are very many channels.
  // The aligned half-precision kernels have no registers to spare for that loop.
  template <class T, bool kAligned, class Body>
  HT_DEVICE void for_each_column(Body body) const {
    constexpr int kSize = Pack<T>::kSize;
    if (lane() >= lanes) return;
    const int first = threadIdx.x % columns * kSize;
    if constexpr (kAligned && kIsHalf<T>) {
      body(first);
    } else {
#pragma unroll 1
      for (int channel = first; channel < channels; channel += columns * kSize) body(channel);
    }
  }
  HT_DEVICE int lane() const { return threadIdx.x / columns; }
};

// Calls body(T{}, std::bool_constant<aligned>{}).
template <class Body>
void with_access(std::initializer_list<View> images, const Body& body) {
  const View& x = *images.begin();
  const auto is_aligned = [](const View& view) { return !view || has_aligned_rows(view); };
  const bool aligned = (x.dtype == DType::f32 || x.shape[3] <= 8 * kMostThreads) &&
                       x.shape[3] * size_of(x.dtype) % kVectorBytes == 0 &&
                       std::ranges::all_of(images, is_aligned);
  with_float(x.dtype, [&](auto type) {
    aligned ? body(type, std::true_type{}) : body(type, std::false_type{});
  });
}

// Consecutive pixels of one row, which one block works on.
struct Run {
  int sample, row, first, end;
};

HT_DEVICE Run row_of_block(const Geometry& shape) {
  uint32_t block = blockIdx.x;
  const int row = take_digit(block, shape.height);
  return {static_cast<int>(block), row, 0, shape.width};
}

// Taken backwards: what the sums read last is still in L2.
HT_DEVICE Run chunk_of_block(const Geometry& shape) {
  uint32_t block = gridDim.x - 1 - blockIdx.x;
  const int size = kApplyDepth * shape.lanes, first = take_digit(block, shape.row_chunks()) * size;
  const int row = take_digit(block, shape.height);
  return {static_cast<int>(block), row, first, min(first + size, shape.width)};
}

// One thread's pixels of a run, in one image.
template <class T, bool kAligned>
struct Cursor {
  std::byte* at;
  int64_t step, channel_step;
  int count;

  HT_DEVICE Cursor(const Strided<4>& image, const Geometry& shape, const Run& run, int channel,
                   int lane)
      : at(image.at(run.sample, run.row, run.first + lane, channel)),
        step(shape.lanes * image.steps[2]),
        channel_step(image.steps[3]),
        count(shape.channels - channel) {}

  // Each moves on to the thread's next pixel.
  HT_DEVICE Pack<T> load() {
    const Pack<T> pack = kAligned ? Pack<T>::load(at) : Pack<T>::gather(at, channel_step, count);
    at += step;
    return pack;
  }
  HT_DEVICE void store(const float* values) {
    const Pack<T> pack = Pack<T>::round(values);
    kAligned ? pack.store(at) : pack.scatter(at, channel_step, count);
    at += step;
  }
};

// Walks one thread's pixels of a run in kInputs images, kDepth pixels at a time. The constructor
// starts the first loads, so that they are in flight while the caller fetches its constants.
template <class T, bool kAligned, int kInputs, int kAlignedDepth>
class Walk {
 public:
  template <class... Images>
  HT_DEVICE Walk(const Geometry& shape, const Run& run, int channel, const Images&... images)
      : cursors_{{images, shape, run, channel, shape.lane()}...},
        left_(run.end - run.first - shape.lane()),
        lanes_(shape.lanes) {
    fetch();
  }

  // Calls visit(each image's vector) in pixel order.
  template <class Visit>
  HT_DEVICE void each(Visit visit) {
    while (true) {
#pragma unroll
      for (int u = 0; u < kDepth; ++u)
        if (u * lanes_ < left_) visit(held_[u]);
      left_ -= kDepth * lanes_;
      if (left_ <= 0) return;
      fetch();
    }
  }

 private:
  static constexpr int kDepth = kAligned ? kAlignedDepth : 1;

  HT_DEVICE void fetch() {
#pragma unroll
    for (int u = 0; u < kDepth; ++u)
      if (u * lanes_ < left_)
        for (int k = 0; k < kInputs; ++k) held_[u][k] = cursors_[k].load();
  }

  Cursor<T, kAligned> cursors_[kInputs];
  int left_, lanes_;
  Pack<T> held_[kDepth][kInputs];
};

struct Parameters {
  Strided<3> stats;
  Strided<1> weight, bias;
  bool silu;

  Parameters(const GroupNorm& norm)
      : stats(norm.stats),
        weight(norm.weight),
        bias(norm.bias),
        silu(norm.desc.activation == HT_ACTIVATION_SILU) {}
};

// How one sample's channel is normalised: z = (x - mean) * scale + bias. A small kernel leaves
// these in the workspace, where a thread finds those of its column in a few wide loads.
enum Constant { kMean, kScale, kBias, kOffset, kSlope, kConstants };

struct Constants {
  float* data;  // [N, kConstants, padded]
  int padded;

  static Constants reserve(Launcher& on, int64_t samples, const Geometry& shape) {
    return {on.reserve<float>(samples * kConstants * shape.padded), shape.padded};
  }
  HT_DEVICE float* of(int64_t sample, Constant which, int channel) const {
    return data + (sample * kConstants + which) * padded + channel;
  }
  template <int kSize>
  HT_DEVICE void load(float (&values)[kSize], int sample, Constant which, int channel) const {
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      const float4 four = __ldg(reinterpret_cast<const float4*>(of(sample, which, channel + i)));
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }
  // Calls body(channel) for the channels of a group, and for the padding with the last group's.
  template <class Body>
  static HT_DEVICE void for_each_channel(const Geometry& shape, int group, Body body) {
    const int width = shape.group_width.value;
    const int end = group + 1 == shape.groups ? shape.padded : (group + 1) * width;
    for (int channel = group * width + threadIdx.x; channel < end; channel += blockDim.x)
      body(channel);
  }
  HT_DEVICE void set_group(const Geometry& shape, const Parameters& p, int sample, int group,
                           float mean, float rstd) const {
    for_each_channel(shape, group, [&](int channel) {
      const int real = min(channel, shape.channels - 1);
      *of(sample, kMean, channel) = mean;
      *of(sample, kScale, channel) = p.weight ? rstd * p.weight.get(real) : rstd;
      *of(sample, kBias, channel) = p.bias ? p.bias.get(real) : 0;
    });
  }
};

// Fills kMean, kScale and kBias from the statistics.
void spread_stats(Launcher& on, const GroupNorm& norm, const Geometry& shape,
                  const Constants& constants);

template <class T>
struct Column {
  static constexpr int kSize = Pack<T>::kSize;
  float mean[kSize], scale[kSize], bias[kSize];

  HT_DEVICE Column(const Constants& constants, int sample, int channel) {
    constants.load(mean, sample, kMean, channel);
    constants.load(scale, sample, kScale, channel);
    constants.load(bias, sample, kBias, channel);
  }
};

// Within 1e-6 for ordinary z; tanh.approx would be up to a third off below -8.
HT_DEVICE float fast_sigmoid(float z) { return reciprocal_flushed(1 + exp2_flushed(-kLog2E * z)); }

// Two sums for each channel of a thread's column. Shared memory holds them as [lanes, padded]
// pairs.
template <int kSize>
struct Sums {
  float first[kSize] = {}, second[kSize] = {};

  HT_DEVICE void share(const Geometry& shape, int channel) const {
    auto* to =
        reinterpret_cast<float4*>(dynamic_shared()) + (shape.lane() * shape.padded + channel) / 2;
#pragma unroll
    for (int i = 0; i < kSize; i += 2)
      to[i / 2] = {first[i], second[i], first[i + 1], second[i + 1]};
  }
};

HT_DEVICE float2 sum_over_lanes(const Geometry& shape, int channel) {
  const auto* sums = reinterpret_cast<const float2*>(dynamic_shared());
  float2 sum = sums[channel];
#pragma unroll 4
  for (int lane = 1; lane < shape.lanes; ++lane) {
    const float2 next = sums[lane * shape.padded + channel];
    sum.x += next.x, sum.y += next.y;
  }
  return sum;
}

}  // namespace ht::cuda

// GroupNorm + SiLU on NHWC tensors, forward and backward, sm_80 and later.
//
// Maths    z = (x - mean) * rstd * weight + bias, y = z * sigmoid(z); fp32, rounded once on store.
// Steps    Each direction has three: partials, merge, apply. The first and last take a band of
//          rows; the merge takes the partials of the whole image.
// Tile     A block covers consecutive pixels with all their channels. A thread keeps one 16-byte
//          column of channels and takes every `lanes`-th pixel, so a block reads one contiguous
//          run.
// Order    A partial belongs to one segment of one image row. Its order follows from the width,
//          channels and groups, and the merge's from those and the height, so neither the batch nor
//          the cut into bands changes a bit, forward or backward.
// Assumes  C % 8 == 0 and C <= 4096 (2048 in fp32); groups of at most 1024 channels; dense bands;
//          at most 65535 samples and rows. fp32 is instantiated for the checks alone.
#pragma once
#include "common.cuh"

// Blocks have up to 320 threads unless one pixel needs more. The bound keeps two of them on an SM.
constexpr int kBlockThreads = 320, kBoundThreads = 2 * kBlockThreads;
constexpr int kSegmentSteps = 16,
              kApplyDepth = 4;  // pixels a thread takes of a segment, and of a chunk

struct Shape {
  int samples, height, width, channels, groups;
};

// Rows [first_row, first_row + rows) of every sample, stored as a dense [N, rows, W, C] tensor.
struct Band {
  int first_row, rows;
};

// Everything that fixes a summation order. None of it depends on the batch, the band or the device.
struct Plan : Shape {
  int group_width;
  uint32_t group_reciprocal;
  double element_share;   // 1 / the elements of a group
  int vectors, lanes;     // a block's threads: vectors of a pixel, by pixels side by side
  int team, log2_team;    // threads that merge the channels of one group
  int segment, segments;  // pixels in a segment (a row's last may be short), segments in a row

  Plan(Shape shape, int vector_size) : Shape(shape) {
    group_width = channels / groups;
    group_reciprocal = ceil_div<uint64_t>(1ull << 31, group_width);
    element_share = 1 / (double(height) * width * group_width);
    vectors = channels / vector_size;
    for (lanes = 1; 2 * lanes * vectors <= kBlockThreads;) lanes *= 2;
    for (log2_team = 0; log2_team < 5 && 2 * groups << log2_team <= lanes * vectors;) ++log2_team;
    team = 1 << log2_team;
    segment = std::min(width, kSegmentSteps * lanes);
    segments = ceil_div(width, segment);
  }

  __host__ __device__ int partials_per_sample() const { return height * segments; }
  __device__ int group_of(int channel) const { return __umulhi(2 * channel, group_reciprocal); }
};

// Consecutive pixels of one sample that one block works on.
struct Run {
  int sample, pixels;
  int64_t offset;   // of the first element, in the band
  int64_t partial;  // which partial it makes, in the whole image
};

// Grid: (segments, rows, samples).
__device__ Run segment_of_block(const Plan& plan, Band band) {
  const int column = blockIdx.x * plan.segment;
  const int64_t sample = blockIdx.z;
  return {int(sample), min(plan.segment, plan.width - column),
          ((sample * band.rows + blockIdx.y) * plan.width + column) * plan.channels,
          (sample * plan.height + band.first_row + blockIdx.y) * plan.segments + blockIdx.x};
}

// Grid: (chunks, samples), taken backwards: what the partials step read last is still in L2.
__device__ Run chunk_of_block(const Plan& plan, Band band, int chunk) {
  const int64_t sample = gridDim.y - 1 - blockIdx.y, area = int64_t{band.rows} * plan.width;
  const int64_t first = int64_t{gridDim.x - 1 - blockIdx.x} * chunk;
  return {int(sample), int(min(int64_t{chunk}, area - first)),
          (sample * area + first) * plan.channels, 0};
}

__device__ __forceinline__ float sigmoid(float z) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-1.4426950409f * z));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

__device__ __forceinline__ float silu_slope(float z) {
  const float s = sigmoid(z);
  return s * fmaf(z, 1 - s, 1);
}

template <class T>
struct Parameters {
  const float2* statistics;  // [N, groups]: mean, rstd
  const T *weight, *bias;    // [C]
};

// What a thread needs to normalise its column of channels.
template <class T>
struct Column {
  float mean[Pack<T>::kSize], scale[Pack<T>::kSize];
  Pack<T> bias;

  __device__ Column(const Plan& plan, const Parameters<T>& parameters, int sample, int channel)
      : bias(Pack<T>::load(parameters.bias + channel)) {
    const auto weight = Pack<T>::load(parameters.weight + channel);
#pragma unroll
    for (int i = 0; i < Pack<T>::kSize; ++i) {
      const float2 group =
          __ldg(parameters.statistics + sample * plan.groups + plan.group_of(channel + i));
      mean[i] = group.x;
      scale[i] = group.y * weight[i];
    }
  }
};

// Walks one thread's pixels of a run in kInputs tensors, kDepth pixels at a time. The constructor
// starts the first loads, so that they are in flight while the caller fetches its constants.
template <class T, int kInputs, int kDepth>
class Walk {
 public:
  __device__ Walk(const T* const (&inputs)[kInputs], const Plan& plan, const Run& run, int lane,
                  int channel)
      : at_(lane * plan.channels + channel),
        step_(plan.lanes * plan.channels),
        end_(run.pixels * plan.channels) {
    for (int k = 0; k < kInputs; ++k) inputs_[k] = inputs[k] + run.offset;
    fetch();
  }

  // Calls visit(vectors, offset in the run) in pixel order.
  template <class Visit>
  __device__ void each(Visit visit) {
    while (true) {
#pragma unroll
      for (int u = 0; u < kDepth; ++u)
        if (at_ + u * step_ < end_) visit(held_[u], at_ + u * step_);
      at_ += kDepth * step_;
      if (at_ >= end_) return;
      fetch();
    }
  }

 private:
  __device__ void fetch() {
#pragma unroll
    for (int u = 0; u < kDepth; ++u)
      if (at_ + u * step_ < end_)
        for (int k = 0; k < kInputs; ++k) held_[u][k] = Pack<T>::load(inputs_[k] + at_ + u * step_);
  }

  const T* inputs_[kInputs];
  int at_, step_, end_;
  Pack<T> held_[kDepth][kInputs];
};

// Two sums for each channel of a thread's column. Shared memory holds them as [lanes, C] pairs.
template <int kSize>
struct Sums {
  float first[kSize] = {}, second[kSize] = {};

  __device__ void store(float2* to) const {
#pragma unroll
    for (int i = 0; i < kSize; i += 2)
      *reinterpret_cast<float4*>(to + i) = {first[i], second[i], first[i + 1], second[i + 1]};
  }
};

__device__ float2 sum_over_lanes(const float2* sums, const Plan& plan, int channel) {
  float2 sum = sums[channel];
#pragma unroll 4
  for (int lane = 1; lane < plan.lanes; ++lane) {
    const float2 next = sums[lane * plan.channels + channel];
    sum.x += next.x, sum.y += next.y;
  }
  return sum;
}

// ---- Forward ----

// partials[N, H, segments, groups] = (mean, sum of squared deviations from that mean).
// Each channel is summed relative to its value in the segment's first pixel, so a large mean never
// meets a square and a constant gives exactly zero. The block is rounded up to whole warps.
template <class T>
__global__ void __launch_bounds__(kBoundThreads)
    forward_partials(const T* __restrict__ x, float2* __restrict__ partials, Plan plan, Band band) {
  constexpr int kSize = Pack<T>::kSize;
  extern __shared__ __align__(16) float2 sums[];
  float* pivots = reinterpret_cast<float*>(sums + plan.lanes * plan.channels);
  const Run run = segment_of_block(plan, band);
  const int thread = threadIdx.x, lane = thread / plan.vectors,
            channel = thread % plan.vectors * kSize;

  if (lane < plan.lanes) {
    Walk<T, 1, 8> walk({x}, plan, run, lane, channel);
    const auto pivot = Pack<T>::load(x + run.offset + channel);
    Sums<kSize> mine;
    walk.each([&](const Pack<T>* in, int) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const float deviation = in[0][i] - pivot[i];
        mine.first[i] += deviation;
        mine.second[i] = fmaf(deviation, deviation, mine.second[i]);
      }
    });
    mine.store(sums + lane * plan.channels + channel);
    if (lane == 0)
      for (int i = 0; i < kSize; ++i) pivots[channel + i] = pivot[i];
  }
  __syncthreads();

  const float count = run.pixels, reciprocal = __fdividef(1, count);
#pragma unroll 1
  for (int c = thread; c < plan.channels; c += blockDim.x) {
    const float2 sum = sum_over_lanes(sums, plan, c);
    sums[c] = {fmaf(sum.x, reciprocal, pivots[c]),
               fmaxf(fmaf(-sum.x * reciprocal, sum.x, sum.y), 0)};
  }
  __syncthreads();

  // A team merges the channels of one group, relative to the mean of its first channel.
  const int member = thread & (plan.team - 1), teams_per_warp = 32 >> plan.log2_team;
#pragma unroll 1
  for (int first = thread / 32 * teams_per_warp; first < plan.groups;
       first += blockDim.x >> plan.log2_team) {
    const int group = first + (thread % 32 >> plan.log2_team);
    const float2* moments = sums + min(group, plan.groups - 1) * plan.group_width;
    const float pivot = moments[0].x;
    float sum = 0, squares = 0;
#pragma unroll 2
    for (int c = member; c < plan.group_width; c += plan.team) {
      const float deviation = moments[c].x - pivot;
      sum += deviation;
      squares += fmaf(deviation * count, deviation, moments[c].y);
    }
    sum = team_sum(sum, plan.team), squares = team_sum(squares, plan.team);
    const float shift = __fdividef(sum, plan.group_width);
    if (member == 0 && group < plan.groups)
      partials[run.partial * plan.groups + group] = {pivot + shift,
                                                     fmaxf(fmaf(-shift * count, sum, squares), 0)};
  }
}

// Grid: (groups, samples). One pass in fp64, relative to the first partial's mean.
__global__ void __launch_bounds__(1024)
    forward_merge(const float2* __restrict__ partials, float2* __restrict__ statistics, Plan plan,
                  float epsilon) {
  constexpr int kDepth = 4;
  __shared__ double2 warps[32];
  const int thread = threadIdx.x, count = plan.partials_per_sample();
  const int last_segment = plan.width - (plan.segments - 1) * plan.segment;
  partials += int64_t{count} * plan.groups * blockIdx.y + blockIdx.x;
  const float pivot = partials[0].x;

  double sum = 0, squares = 0;
  for (int first = thread; first < count; first += kDepth * blockDim.x) {
    float2 held[kDepth];
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      const int64_t i = first + u * blockDim.x;
      held[u] = i < count ? partials[i * plan.groups] : float2{pivot, 0};
    }
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      const bool is_short =
          last_segment != plan.segment && (first + u * blockDim.x + 1) % plan.segments == 0;
      const double elements = (is_short ? last_segment : plan.segment) * plan.group_width;
      const double deviation = double(held[u].x) - pivot;
      sum += elements * deviation;
      squares += held[u].y + elements * deviation * deviation;
    }
  }
  sum = team_sum(sum, 32), squares = team_sum(squares, 32);
  if (blockDim.x > 32) {
    if (thread % 32 == 0) warps[thread / 32] = {sum, squares};
    __syncthreads();
    if (thread >= 32) return;
    const double2 warp = thread < blockDim.x / 32 ? warps[thread] : double2{};
    sum = team_sum(warp.x, 32), squares = team_sum(warp.y, 32);
  }
  if (thread == 0) {
    const double shift = sum * plan.element_share,
                 variance = squares * plan.element_share - shift * shift;
    statistics[blockIdx.y * plan.groups + blockIdx.x] = {float(pivot + shift),
                                                         rsqrtf(fmaxf(variance, 0) + epsilon)};
  }
}

template <class T>
__global__ void __launch_bounds__(kBoundThreads)
    forward_apply(const T* __restrict__ x, Parameters<T> parameters, T* __restrict__ y, Plan plan,
                  Band band, int chunk) {
  constexpr int kSize = Pack<T>::kSize;
  const Run run = chunk_of_block(plan, band, chunk);
  const int channel = threadIdx.x * kSize;
  Walk<T, 1, kApplyDepth> walk({x}, plan, run, threadIdx.y, channel);
  const Column<T> column(plan, parameters, run.sample, channel);
  walk.each([&](const Pack<T>* in, int at) {
    float out[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float z = fmaf(in[0][i] - column.mean[i], column.scale[i], column.bias[i]);
      out[i] = z * sigmoid(z);
    }
    Pack<T>::round(out).store(y + run.offset + at);
  });
}

// ---- Backward ----

// partials[N, H, segments, C] = (sum of dz, sum of dz * (x - mean)), where dz = dy * silu'(z).
template <class T>
__global__ void __launch_bounds__(kBoundThreads)
    backward_partials(const T* __restrict__ x, const T* __restrict__ dy, Parameters<T> parameters,
                      float2* __restrict__ partials, Plan plan, Band band) {
  constexpr int kSize = Pack<T>::kSize;
  extern __shared__ __align__(16) float2 sums[];
  const Run run = segment_of_block(plan, band);
  const int lane = threadIdx.y, channel = threadIdx.x * kSize;
  Walk<T, 2, 4> walk({x, dy}, plan, run, lane, channel);
  const Column<T> column(plan, parameters, run.sample, channel);
  Sums<kSize> mine;
  walk.each([&](const Pack<T>* in, int) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float centred = in[0][i] - column.mean[i];
      const float dz = in[1][i] * silu_slope(fmaf(centred, column.scale[i], column.bias[i]));
      mine.first[i] += dz;
      mine.second[i] = fmaf(dz, centred, mine.second[i]);
    }
  });
  mine.store(sums + lane * plan.channels + channel);
  __syncthreads();
#pragma unroll 1
  for (int c = lane * plan.vectors + threadIdx.x; c < plan.channels; c += plan.lanes * plan.vectors)
    partials[run.partial * plan.channels + c] = sum_over_lanes(sums, plan, c);
}

// What the backward merge leaves for the apply step.
struct Merged {
  float2* channels;  // [N, C]: each sample's dbias, dweight
  float2* groups;    // [N, groups]: (a, b) in dx = dz * rstd * weight + a + b * (x - mean)
};

// Grid: (groups, samples). Block: (channels of the group, a power of two), one warp at least.
template <class T>
__global__ void __launch_bounds__(1024)
    backward_merge(const float2* __restrict__ partials, Parameters<T> parameters, Merged merged,
                   Plan plan) {
  constexpr int kDepth = 8;
  __shared__ float2 tree[1024];
  const int lane = threadIdx.y, thread = lane * plan.group_width + threadIdx.x,
            count = plan.partials_per_sample();
  const int channel = blockIdx.x * plan.group_width + threadIdx.x,
            group = blockIdx.y * plan.groups + blockIdx.x;
  const float rstd = parameters.statistics[group].y, weight = parameters.weight[channel];
  partials += int64_t{count} * plan.channels * blockIdx.y + channel;

  float2 sum = {};
  for (int first = lane; first < count; first += kDepth * blockDim.y) {
    float2 held[kDepth];
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      const int64_t i = first + u * blockDim.y;
      held[u] = i < count ? partials[i * plan.channels] : float2{};
    }
    for (float2 next : held) sum.x += next.x, sum.y += next.y;
  }
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) tree[thread] = sum;
    __syncthreads();
    if (lane < half)
      sum.x += tree[thread + half * plan.group_width].x,
          sum.y += tree[thread + half * plan.group_width].y;
  }
  if (lane == 0) {
    merged.channels[blockIdx.y * plan.channels + channel] = {sum.x, sum.y * rstd};
    tree[thread] = {sum.x * weight, sum.y * rstd * weight};
  }
  __syncthreads();
  if (thread >= 32) return;
  sum = {};
  for (int c = thread; c < plan.group_width; c += 32) sum.x += tree[c].x, sum.y += tree[c].y;
  sum = {team_sum(sum.x, 32), team_sum(sum.y, 32)};
  const float factor = -rstd * float(plan.element_share);
  if (thread == 0) merged.groups[group] = {sum.x * factor, sum.y * factor * rstd};
}

// The first blocks also add up dweight and dbias in sample order, which saves a launch.
template <class T>
__global__ void __launch_bounds__(kBoundThreads)
    backward_apply(const T* __restrict__ x, const T* __restrict__ dy, Parameters<T> parameters,
                   Merged merged, T* __restrict__ dx, float* dweight, float* dbias, Plan plan,
                   Band band, int chunk) {
  constexpr int kSize = Pack<T>::kSize;
  const int threads = plan.lanes * plan.vectors, thread = threadIdx.y * plan.vectors + threadIdx.x;
  if (blockIdx.y == 0 && blockIdx.x < kSize)
    for (int c = blockIdx.x * threads + thread; c < plan.channels;
         c += min(gridDim.x, kSize) * threads) {
      float2 sum = {};
#pragma unroll 8
      for (int sample = 0; sample < plan.samples; ++sample) {
        const float2 next = __ldg(merged.channels + sample * plan.channels + c);
        sum.x += next.x, sum.y += next.y;
      }
      dbias[c] = sum.x, dweight[c] = sum.y;
    }

  const Run run = chunk_of_block(plan, band, chunk);
  const int channel = threadIdx.x * kSize;
  Walk<T, 2, kApplyDepth> walk({x, dy}, plan, run, threadIdx.y, channel);
  const Column<T> column(plan, parameters, run.sample, channel);
  float2 line[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i)
    line[i] = __ldg(merged.groups + run.sample * plan.groups + plan.group_of(channel + i));
  walk.each([&](const Pack<T>* in, int at) {
    float out[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float centred = in[0][i] - column.mean[i];
      const float dz = in[1][i] * silu_slope(fmaf(centred, column.scale[i], column.bias[i]));
      out[i] = fmaf(dz, column.scale[i], fmaf(centred, line[i].y, line[i].x));
    }
    Pack<T>::round(out).store(dx + run.offset + at);
  });
}

// ---- Launches ----

constexpr float kEpsilon = 1e-5f;

// One layer: its parameters, its workspace and the six launches.
template <class T>
struct GroupNorm {
  Plan plan;
  Buffer<T> weight, bias;
  Buffer<float> dweight, dbias;
  Buffer<float2> partials, statistics, merged_channels, merged_groups;

  explicit GroupNorm(Shape s)
      : plan(s, Pack<T>::kSize),
        weight(s.channels),
        bias(s.channels),
        dweight(s.channels),
        dbias(s.channels),
        partials(int64_t{s.samples} * plan.partials_per_sample() * s.channels),
        statistics(s.samples * s.groups),
        merged_channels(s.samples * s.channels),
        merged_groups(s.samples * s.groups) {}

  Parameters<T> parameters() const { return {statistics.get(), weight.get(), bias.get()}; }
  Merged merged() const { return {merged_channels.get(), merged_groups.get()}; }
  dim3 block() const { return dim3(plan.vectors, plan.lanes); }
  dim3 segment_grid(Band band) const { return dim3(plan.segments, band.rows, plan.samples); }
  int sums_bytes() const { return plan.lanes * plan.channels * sizeof(float2); }

  // The apply steps sum nothing, so their chunk is free. One round of loads a thread is fastest.
  int chunk() const { return kApplyDepth * plan.lanes; }
  dim3 chunk_grid(Band band) const {
    return dim3(ceil_div<int64_t>(int64_t{band.rows} * plan.width, chunk()), plan.samples);
  }

  void partials_forward(Band band, const T* x, cudaStream_t stream) {
    const int threads = ceil_div(plan.lanes * plan.vectors, 32) * 32,
              bytes = sums_bytes() + plan.channels * sizeof(float);
    forward_partials<<<segment_grid(band), threads, bytes, stream>>>(x, partials.get(), plan, band);
  }
  void merge_forward(cudaStream_t stream) {
    const int threads = std::min(ceil_div(plan.partials_per_sample(), 128) * 32, 1024);
    forward_merge<<<dim3(plan.groups, plan.samples), threads, 0, stream>>>(
        partials.get(), statistics.get(), plan, kEpsilon);
  }
  void apply_forward(Band band, const T* x, T* y, cudaStream_t stream) {
    forward_apply<<<chunk_grid(band), block(), 0, stream>>>(x, parameters(), y, plan, band,
                                                            chunk());
  }

  void partials_backward(Band band, const T* x, const T* dy, cudaStream_t stream) {
    backward_partials<<<segment_grid(band), block(), sums_bytes(), stream>>>(
        x, dy, parameters(), partials.get(), plan, band);
  }
  void merge_backward(cudaStream_t stream) {
    int lanes = 1;
    while (lanes * plan.group_width < 32 ||
           (2 * lanes * plan.group_width <= 1024 && 8 * lanes < plan.partials_per_sample()))
      lanes *= 2;
    backward_merge<<<dim3(plan.groups, plan.samples), dim3(plan.group_width, lanes), 0, stream>>>(
        partials.get(), parameters(), merged(), plan);
  }
  void apply_backward(Band band, const T* x, const T* dy, T* dx, cudaStream_t stream) {
    backward_apply<<<chunk_grid(band), block(), 0, stream>>>(
        x, dy, parameters(), merged(), dx, dweight.get(), dbias.get(), plan, band, chunk());
  }

  void forward(const T* x, T* y, cudaStream_t stream = nullptr) {
    partials_forward({0, plan.height}, x, stream);
    merge_forward(stream);
    apply_forward({0, plan.height}, x, y, stream);
  }
  void backward(const T* x, const T* dy, T* dx, cudaStream_t stream = nullptr) {
    partials_backward({0, plan.height}, x, dy, stream);
    merge_backward(stream);
    apply_backward({0, plan.height}, x, dy, dx, stream);
  }
};

// GroupNorm forward in three steps: each row's statistics, their merge, and apply.
#include <optional>

#include "kernels/cuda/work.hpp"
#include "kernels/group_norm/group_norm_cuda.cuh"

namespace ht::cuda {
namespace {

struct RowArgs {
  Geometry shape;
  Strided<4> x, row_stats;
};

// A team of lanes merges the channels of one group, relative to the mean of its first channel.
HT_DEVICE void merge_channels(const RowArgs& a, const Run& run, const float2* by_channel) {
  const int width = a.shape.group_width.value, groups = a.shape.groups;
  int team = 1;
  while (team < 32 && 2 * team * groups <= blockDim.x) team *= 2;
  const float count = a.shape.width;
#pragma unroll 1
  for (int first = threadIdx.x / 32 * (32 / team); first < groups; first += blockDim.x / team) {
    const int group = first + lane_id() / team, member = lane_id() % team;
    const float2* moments = by_channel + min(group, groups - 1) * width;
    const float pivot = moments[0].x;
    float sum = 0, squares = 0;
#pragma unroll 2
    for (int c = member; c < width; c += team) {
      const float deviation = moments[c].x - pivot;
      sum += deviation;
      squares += fmaf(deviation * count, deviation, moments[c].y);
    }
    sum = team_sum(sum, team), squares = team_sum(squares, team);
    if (member != 0 || group >= groups) continue;
    const float shift = __fdividef(sum, width);
    a.row_stats.element<float>(run.sample, run.row, group, 0) = pivot + shift;
    a.row_stats.element<float>(run.sample, run.row, group, 1) =
        fmaxf(fmaf(-shift * count, sum, squares), 0);
  }
}

// Each channel is summed relative to its value in the row's first pixel, so a large mean never
// meets a square, and a constant gives exactly zero.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostThreads) group_norm_rows(const RowArgs a) {
  constexpr int kSize = Pack<T>::kSize;
  const Geometry& shape = a.shape;
  auto* sums = reinterpret_cast<float2*>(dynamic_shared());
  auto* pivots = reinterpret_cast<float*>(sums + shape.lanes * shape.padded);
  const Run run = row_of_block(shape);
  shape.for_each_column<T, kAligned>([&](int channel) {
    Walk<T, kAligned, 1, 8> walk(shape, run, channel, a.x);
    const Pack<T> pivot = Cursor<T, kAligned>(a.x, shape, run, channel, 0).load();
    Sums<kSize> mine;
    walk.each([&](const Pack<T>* in) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const float deviation = in[0][i] - pivot[i];
        mine.first[i] += deviation;
        mine.second[i] = fmaf(deviation, deviation, mine.second[i]);
      }
    });
    mine.share(shape, channel);
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      if (shape.lane() == 0) pivots[channel + i] = pivot[i];
  });
  __syncthreads();

  const float reciprocal = __fdividef(1, shape.width);
#pragma unroll 1
  for (int c = threadIdx.x; c < shape.channels; c += blockDim.x) {
    const float2 sum = sum_over_lanes(shape, c);
    sums[c] = {fmaf(sum.x, reciprocal, pivots[c]),
               fmaxf(fmaf(-sum.x * reciprocal, sum.x, sum.y), 0)};
  }
  __syncthreads();
  merge_channels(a, run, sums);
}

void run(Launcher& on, const GroupNormRowStats& op) {
  const Geometry shape(op.x, op.row_stats.shape[2]);
  const Work work(on, "group_norm", bytes_held(op.x));
  with_access({op.x}, [&]<class T>(T, auto aligned) {
    on.launch(group_norm_rows<T, aligned()>, op.x.shape[0] * shape.height, shape.threads(),
              {shape, op.x, op.row_stats}, shape.sums_bytes() + shape.padded * sizeof(float));
  });
}

// Where a block that has a group's statistics puts its channels' constants.
struct SpreadArgs {
  Geometry shape;
  Parameters parameters;
  Constants constants;
};

__global__ void __launch_bounds__(32) group_norm_spread(const SpreadArgs a) {
  uint32_t sample = blockIdx.x;
  const int group = take_digit(sample, a.shape.groups);
  const Strided<3>& stats = a.parameters.stats;
  a.constants.set_group(a.shape, a.parameters, sample, group,
                        stats.element<float>(sample, group, 0),
                        stats.element<float>(sample, group, 1));
}

struct MergeArgs {
  Strided<4> row_stats;
  Strided<3> stats;
  int rows, groups;
  double row_elements, eps;
  std::optional<SpreadArgs> spread;  // saves forward a launch
};

// A block takes a sample's group: one pass in fp64, relative to the first row's mean.
__global__ void __launch_bounds__(1024) group_norm_merge(const MergeArgs a) {
  __shared__ double warps[2][32];
  __shared__ float2 merged;
  uint32_t sample = blockIdx.x;
  const int group = take_digit(sample, a.groups);
  const double pivot = a.row_stats.element<float>(sample, 0, group, 0);
  double sum = 0, squares = 0;
#pragma unroll 4
  for (int row = threadIdx.x; row < a.rows; row += blockDim.x) {
    const double deviation = a.row_stats.element<float>(sample, row, group, 0) - pivot;
    sum += deviation;
    squares +=
        a.row_stats.element<float>(sample, row, group, 1) + a.row_elements * deviation * deviation;
  }
  sum = block_sum(sum, warps[0]), squares = block_sum(squares, warps[1]);
  if (threadIdx.x == 0) {
    const double shift = sum / a.rows,
                 variance = squares / (a.row_elements * a.rows) - shift * shift;
    merged = {static_cast<float>(pivot + shift),
              static_cast<float>(1 / sqrt((variance < 0 ? 0 : variance) + a.eps))};
    a.stats.element<float>(sample, group, 0) = merged.x;
    a.stats.element<float>(sample, group, 1) = merged.y;
  }
  if (!a.spread) return;
  __syncthreads();
  a.spread->constants.set_group(a.spread->shape, a.spread->parameters, sample, group, merged.x,
                                merged.y);
}

void merge(Launcher& on, const GroupNormMerge& op, std::optional<SpreadArgs> spread) {
  const int rows = narrow(op.row_stats.shape[1], "the row count"), groups = op.row_stats.shape[2];
  const Work work(on, "group_norm", bytes_held(op.row_stats));
  on.launch(
      group_norm_merge, op.stats.shape[0] * groups, std::min(ceil_div(rows, 128) * 32, 1024),
      {op.row_stats, op.stats, rows, groups, static_cast<double>(op.row_elements), op.eps, spread});
}

void run(Launcher& on, const GroupNormMerge& op) { merge(on, op, std::nullopt); }

struct ApplyArgs {
  Geometry shape;
  Strided<4> x, y;
  Constants constants;
  bool silu;
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostThreads) group_norm_apply(const ApplyArgs a) {
  constexpr int kSize = Pack<T>::kSize;
  const Run run = chunk_of_block(a.shape);
  a.shape.for_each_column<T, kAligned>([&](int channel) {
    Walk<T, kAligned, 1, kApplyDepth> walk(a.shape, run, channel, a.x);
    const Column<T> column(a.constants, run.sample, channel);
    Cursor<T, kAligned> y(a.y, a.shape, run, channel, a.shape.lane());
    walk.each([&](const Pack<T>* in) {
      float z[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        z[i] = fmaf(in[0][i] - column.mean[i], column.scale[i], column.bias[i]);
      if (a.silu)
#pragma unroll
        for (int i = 0; i < kSize; ++i) z[i] *= fast_sigmoid(z[i]);
      y.store(z);
    });
  });
}

void run(Launcher& on, const GroupNormForward& op) {
  const GroupNorm& norm = op.norm;
  const int64_t samples = norm.x.shape[0];
  const Geometry shape(norm.x, norm.desc.groups);
  const SpreadArgs spread{shape, norm, Constants::reserve(on, samples, shape)};
  const Work work(on, "group_norm", bytes_held({norm.x, op.y}));
  if (op.stats_given) {
    spread_stats(on, norm, shape, spread.constants);
  } else {
    const View rows =
        on.scratch(DType::f32, std::array<int64_t, 4>{samples, shape.height, shape.groups, 2});
    run(on, GroupNormRowStats{norm.x, rows});
    merge(on, {rows, norm.stats, int64_t{shape.width} * shape.group_width.value, norm.desc.eps},
          spread);
  }
  const Geometry flat = shape.flattened({norm.x, op.y});
  with_access({norm.x, op.y}, [&]<class T>(T, auto aligned) {
    on.launch(group_norm_apply<T, aligned()>, samples * flat.height * flat.row_chunks(),
              flat.columns * flat.lanes,
              {flat, norm.x, op.y, spread.constants, spread.parameters.silu});
  });
}

HT_RUN_ON_GPU(GroupNormRowStats);
HT_RUN_ON_GPU(GroupNormMerge);
HT_RUN_ON_GPU(GroupNormForward);

}  // namespace

void spread_stats(Launcher& on, const GroupNorm& norm, const Geometry& shape,
                  const Constants& constants) {
  on.launch(group_norm_spread, norm.x.shape[0] * shape.groups, 32, {shape, norm, constants});
}

}  // namespace ht::cuda

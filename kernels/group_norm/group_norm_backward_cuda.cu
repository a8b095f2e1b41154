// GroupNorm backward. With dz = dy * activation'(z), each row gives its channels' sums of dz and of
// dz * (x - mean). Their totals give dweight, dbias and each group's line, and then
//   dx = dz * scale + offset + slope * (x - mean).
#include "kernels/cuda/work.hpp"
#include "kernels/group_norm/group_norm_cuda.cuh"

namespace ht::cuda {
namespace {

constexpr int kSideThreads = 256;

struct Args {
  Geometry shape;
  Parameters parameters;
  Constants constants;
  Strided<4> x, dy, dx_residual, dx;
  float2* by_row;  // [N, H, C]
  Strided<3> sums, sums_asked_for, whole_sums;
  Strided<1> dweight, dbias;
  int samples, row_lanes;
  float element_share;  // of a group of the whole image
};

template <class T>
HT_DEVICE void through_activation(const Pack<T>* in, const Column<T>& column, bool silu,
                                  float* centred, float* dz) {
#pragma unroll
  for (int i = 0; i < column.kSize; ++i) centred[i] = in[0][i] - column.mean[i], dz[i] = in[1][i];
  if (!silu) return;
#pragma unroll
  for (int i = 0; i < column.kSize; ++i) {
    const float z = fmaf(centred[i], column.scale[i], column.bias[i]), s = fast_sigmoid(z);
    dz[i] *= s * fmaf(z, 1 - s, 1);
  }
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostThreads) group_norm_backward_rows(const Args a) {
  constexpr int kSize = Pack<T>::kSize;
  const Run run = row_of_block(a.shape);
  a.shape.for_each_column<T, kAligned>([&](int channel) {
    Walk<T, kAligned, 2, 4> walk(a.shape, run, channel, a.x, a.dy);
    const Column<T> column(a.constants, run.sample, channel);
    Sums<kSize> mine;
    walk.each([&](const Pack<T>* in) {
      float centred[kSize], dz[kSize];
      through_activation(in, column, a.parameters.silu, centred, dz);
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        mine.first[i] += dz[i];
        mine.second[i] = fmaf(dz[i], centred[i], mine.second[i]);
      }
    });
    mine.share(a.shape, channel);
  });
  __syncthreads();
#pragma unroll 1
  for (int c = threadIdx.x; c < a.shape.channels; c += blockDim.x)
    a.by_row[int64_t{blockIdx.x} * a.shape.channels + c] = sum_over_lanes(a.shape, c);
}

// A block sums the rows of some channels of one sample, `row_lanes` rows side by side.
__global__ void __launch_bounds__(kSideThreads) group_norm_backward_sums(const Args a) {
  __shared__ float2 by_lane[kSideThreads];
  const int width = kSideThreads / a.row_lanes, lane = threadIdx.x / width;
  uint32_t sample = blockIdx.x;
  const int channel =
      take_digit(sample, ceil_div(a.shape.channels, width)) * width + threadIdx.x % width;
  const bool is_real = channel < a.shape.channels;
  float2 sum = {};
#pragma unroll 8
  for (int row = lane; row < a.shape.height && is_real; row += a.row_lanes) {
    const float2 next =
        a.by_row[(int64_t{sample} * a.shape.height + row) * a.shape.channels + channel];
    sum.x += next.x, sum.y += next.y;
  }
  by_lane[threadIdx.x] = sum;
  __syncthreads();
  if (lane != 0 || !is_real) return;
#pragma unroll 4
  for (int i = threadIdx.x + width; i < kSideThreads; i += width)
    sum.x += by_lane[i].x, sum.y += by_lane[i].y;
  sum.y *= a.parameters.stats.element<float>(sample, a.shape.group_width.quotient(channel), 1);
  const auto write = [&](const Strided<3>& to) {
    to.element<float>(sample, channel, 0) = sum.x, to.element<float>(sample, channel, 1) = sum.y;
  };
  write(a.sums);
  if (a.sums_asked_for) write(a.sums_asked_for);
}

HT_DEVICE void sum_samples(const Args& a, int channel) {
  if (channel >= a.shape.channels || !(a.dweight || a.dbias)) return;
  float dbias = 0, dweight = 0;
#pragma unroll 8
  for (int sample = 0; sample < a.samples; ++sample)
    dbias += a.sums.element<float>(sample, channel, 0),
        dweight += a.sums.element<float>(sample, channel, 1);
  if (a.dbias) a.dbias.set(dbias, channel);
  if (a.dweight) a.dweight.set(dweight, channel);
}

// The first blocks make dweight and dbias, and each of the rest the line of one sample's group.
__global__ void __launch_bounds__(32) group_norm_backward_lines(const Args a) {
  const int channel_blocks = ceil_div(a.shape.channels, 32), width = a.shape.group_width.value;
  if (blockIdx.x < channel_blocks) return sum_samples(a, blockIdx.x * 32 + threadIdx.x);
  uint32_t sample = blockIdx.x - channel_blocks;
  const int group = take_digit(sample, a.shape.groups);
  float offset = 0, slope = 0;
  for (int channel = group * width + threadIdx.x; channel < (group + 1) * width; channel += 32) {
    const float weight = a.parameters.weight ? a.parameters.weight.get(channel) : 1;
    offset = fmaf(a.whole_sums.element<float>(sample, channel, 0), weight, offset);
    slope = fmaf(a.whole_sums.element<float>(sample, channel, 1), weight, slope);
  }
  const float rstd = a.parameters.stats.element<float>(sample, group, 1),
              factor = -rstd * a.element_share;
  offset = team_sum(offset) * factor, slope = team_sum(slope) * factor * rstd;
  Constants::for_each_channel(a.shape, group, [&](int channel) {
    *a.constants.of(sample, kOffset, channel) = offset;
    *a.constants.of(sample, kSlope, channel) = slope;
  });
}

template <class T, bool kAligned, bool kResidual>
__global__ void __launch_bounds__(kMostThreads) group_norm_backward_apply(const Args a) {
  constexpr int kSize = Pack<T>::kSize;
  const Run run = chunk_of_block(a.shape);
  a.shape.for_each_column<T, kAligned>([&](int channel) {
    auto walk = [&] {
      if constexpr (kResidual)
        return Walk<T, kAligned, 3, kApplyDepth / 2>(a.shape, run, channel, a.x, a.dy,
                                                     a.dx_residual);
      else
        return Walk<T, kAligned, 2, kApplyDepth>(a.shape, run, channel, a.x, a.dy);
    }();
    const Column<T> column(a.constants, run.sample, channel);
    float offset[kSize], slope[kSize];
    a.constants.load(offset, run.sample, kOffset, channel);
    a.constants.load(slope, run.sample, kSlope, channel);
    Cursor<T, kAligned> dx(a.dx, a.shape, run, channel, a.shape.lane());
    walk.each([&](const Pack<T>* in) {
      float centred[kSize], out[kSize];
      through_activation(in, column, a.parameters.silu, centred, out);
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        out[i] = fmaf(out[i], column.scale[i], fmaf(centred[i], slope[i], offset[i]));
        if constexpr (kResidual) out[i] += in[2][i];
      }
      dx.store(out);
    });
  });
}

void run(Launcher& on, const GroupNormBackward& op) {
  const View& x = op.norm.x;
  const int64_t samples = x.shape[0];
  const Geometry shape(x, op.norm.desc.groups);
  const bool needs_sums = op.sums || op.dweight || op.dbias || !op.whole_sums;
  const View sums = on.scratch(DType::f32, std::array<int64_t, 3>{samples, shape.channels, 2});
  Args a{shape,
         op.norm,
         Constants::reserve(on, samples, shape),
         x,
         op.dy,
         op.dx_residual,
         op.dx,
         on.reserve<float2>(needs_sums ? samples * shape.height * shape.channels : 0),
         sums,
         op.sums,
         op.whole_sums ? op.whole_sums : sums,
         op.dweight,
         op.dbias,
         narrow(samples, "the batch"),
         std::min<int>(std::bit_ceil<unsigned>(ceil_div(shape.height, 8)), 64),
         static_cast<float>(
             1 / (static_cast<double>(op.whole_height) * shape.width * shape.group_width.value))};
  const int64_t sum_bytes = samples * shape.height * shape.channels * sizeof(float2);
  const Work work(on, "group_norm",
                  (needs_sums ? bytes_held({x, op.dy}) + 2 * sum_bytes : 0) +
                      (op.dx ? bytes_held({x, op.dy, op.dx_residual, op.dx}) : 0));
  spread_stats(on, op.norm, shape, a.constants);
  if (needs_sums) {
    with_access({x, op.dy}, [&]<class T>(T, auto aligned) {
      on.launch(group_norm_backward_rows<T, aligned()>, samples * shape.height, shape.threads(), a,
                shape.sums_bytes());
    });
    on.launch(group_norm_backward_sums,
              samples * ceil_div(shape.channels, kSideThreads / a.row_lanes), kSideThreads, a);
  }
  on.launch(group_norm_backward_lines,
            ceil_div(shape.channels, 32) + (op.dx ? samples * shape.groups : 0), 32, a);
  if (!op.dx) return;
  const std::initializer_list<View> images{x, op.dy, op.dx_residual, op.dx};
  a.shape = shape.flattened(images);
  with_access(images, [&]<class T>(T, auto aligned) {
    on.launch(op.dx_residual ? group_norm_backward_apply<T, aligned(), true>
                             : group_norm_backward_apply<T, aligned(), false>,
              samples * a.shape.height * a.shape.row_chunks(), a.shape.columns * a.shape.lanes, a);
  });
}

HT_RUN_ON_GPU(GroupNormBackward);

}  // namespace
}  // namespace ht::cuda

// LayerNorm and RMSNorm, forward and backward.
//
// Tile     A team of threads holds a row in registers, 8 channels each: part of a warp for a short
//          row, so that a block has many teams, or else the whole block. A block takes a run of one
//          sample's rows, and keeps that sample's constants. A row of more than 4,096 channels is
//          taken in several pieces, and read again from the cache for each pass.
// Layout   Tensors are staged to aligned rows of whole vectors, and keep their dtypes.
// Order    A row's sums follow from its length. Runs are cut by the sample's shape alone, and their
//          sums are added in order.
#include "kernels/cuda/access.cuh"
#include "kernels/cuda/staging.hpp"
#include "kernels/cuda/work.hpp"
#include "kernels/layer_norm/layer_norm.hpp"

namespace ht::cuda {
namespace {

constexpr int kMostThreads = 512, kSmallBlock = 128;

struct Eight {
  float at[8];

  template <class Formula>
  static HT_DEVICE Eight of(Formula formula) {
    Eight result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result.at[i] = formula(i);
    return result;
  }
  HT_DEVICE float operator[](int i) const { return at[i]; }
};

// Eight values as they were loaded, so that several loads can be in flight.
struct Raw {
  Pack<float> low, high;

  HT_DEVICE Eight widen(DType dtype) const {
    if (dtype == DType::f32) return Eight::of([&](int i) { return i < 4 ? low[i] : high[i]; });
    if (dtype == DType::bf16)
      return Eight::of([&](int i) { return cuda::widen<Bf16>(low.words[i / 2], i % 2); });
    return Eight::of([&](int i) { return cuda::widen<Fp16>(low.words[i / 2], i % 2); });
  }
};

// Rows of channels, under up to two more indices.
struct Tensor : Strided<2> {
  Tensor(const View& view) : Strided<2>(view) {
    for (int dim = std::max(view.rank - 1, 0); dim < 2; ++dim) steps[dim] = 0;
  }

  HT_DEVICE std::byte* place(int first, int second, int channel) const {
    return at(first, second) + channel * (dtype == DType::f32 ? 4 : 2);
  }
  HT_DEVICE Raw fetch(int first, int second, int channel, bool wanted = true) const {
    Raw raw{};
    if (!*this || !wanted) return raw;
    raw.low = Pack<float>::load(place(first, second, channel));
    if (dtype == DType::f32)
      raw.high = Pack<float>::load(place(first, second, channel) + kVectorBytes);
    return raw;
  }
  HT_DEVICE Eight get_or(float otherwise, int first, int channel) const {
    return *this ? fetch(first, 0, channel).widen(dtype)
                 : Eight::of([&](int) { return otherwise; });
  }
  HT_DEVICE Raw round(const Eight& values) const {
    if (dtype == DType::f32)
      return {Pack<float>::round(values.at), Pack<float>::round(values.at + 4)};
    if (dtype == DType::bf16) return {std::bit_cast<Pack<float>>(Pack<Bf16>::round(values.at))};
    return {std::bit_cast<Pack<float>>(Pack<Fp16>::round(values.at))};
  }
  HT_DEVICE void put(int first, int second, int channel, const Raw& raw) const {
    raw.low.store(place(first, second, channel));
    if (dtype == DType::f32) raw.high.store(place(first, second, channel) + kVectorBytes);
  }
};

struct Geometry {
  int length, channels, padded;
  int team, threads, run_rows, runs;

  // A run is at least `turns` rows for each team, and a sample has at most `most_runs`.
  Geometry(const LayerNorm& op, int turns, int most_runs)
      : length(narrow(op.length(), "the row count")),
        channels(narrow(op.channels(), "the channel count")),
        padded(round_up(channels, 8)) {
    const int vectors = padded / 8;
    team = vectors <= 32 ? std::bit_ceil<unsigned>(vectors)
                         : std::min<int>(round_up(vectors, 32), kMostThreads);
    threads = team <= 32 ? kSmallBlock : team;
    run_rows = teams() * std::max(turns, ceil_div(ceil_div(length, teams()), most_runs));
    runs = ceil_div(length, run_rows);
  }

  HT_BOTH int teams() const { return threads / team; }
  bool is_wide() const { return padded > 8 * team; }

  // Of `value` over the team, over the channel count. The whole block calls; `turn` must alternate.
  HT_DEVICE float2 mean_of(float2 value, int turn) const {
    __shared__ float2 by_warp[2][kMostThreads / 32];
    const auto across = [&](int lanes) {
      value = {team_sum(value.x, lanes), team_sum(value.y, lanes)};
    };
    across(team);
    if (team > 32) {
      if (lane_id() == 0) by_warp[turn][threadIdx.x / 32] = value;
      __syncthreads();
      value = lane_id() < team / 32 ? by_warp[turn][lane_id()] : float2{};
      across(32);
    }
    return {value.x / channels, value.y / channels};
  }
};

struct Norm {
  Geometry shape;
  Tensor x, branch, gate, weight, bias, scale, cos, sin;
  Strided<3> stats;
  Divisor rows_a_position, period;
  float eps;
  bool rms;

  HT_DEVICE Eight gain(int sample, int channel) const {
    const Eight given = scale.get_or(0, sample, channel);
    return Eight::of([&](int i) { return 1 + given[i]; });
  }
  HT_DEVICE Eight factor(int sample, int channel) const {
    const Eight weights = weight.get_or(1, 0, channel), gains = gain(sample, channel);
    return Eight::of([&](int i) { return weights[i] * gains[i]; });
  }

  HT_DEVICE Eight rotated(const Eight& z, int row, uint32_t channel, bool backward) const {
    if (!cos) return z;
    const int position = rows_a_position.quotient(row), column = period.take_digit(channel);
    const Eight c = cos.get_or(0, position, column), s = sin.get_or(0, position, column);
    return Eight::of([&](int i) {
      const int from = backward ? i ^ 1 : i;
      return fmaf(z[i], c[i], z[i ^ 1] * (from % 2 == 0 ? -s[from] : s[from]));
    });
  }
};

// This thread's place in its block's run.
template <bool kWide>
struct Walker {
  const Geometry& shape;
  int sample, first_row, end, own_channel;

  HT_DEVICE explicit Walker(const Geometry& geometry)
      : shape(geometry), own_channel(threadIdx.x % shape.team * 8) {
    uint32_t block = blockIdx.x;
    const int start = take_digit(block, shape.runs) * shape.run_rows;
    sample = block;
    first_row = start + threadIdx.x / shape.team;
    end = first_row + min(shape.run_rows, shape.length - start);  // all teams take the same turns
  }

  // Calls body(channel) for each piece of a real row that this thread holds.
  template <class Body>
  HT_DEVICE void each(int row, Body body) const {
    if (row >= shape.length) return;
#pragma unroll 1
    for (int channel = own_channel; channel < shape.padded; channel += 8 * shape.team) {
      body(channel);
      if (!kWide) break;
    }
  }
  // Rounds `end` so that every team of the block stops together.
  HT_DEVICE int stop() const {
    return first_row + ceil_div(end - first_row, shape.teams()) * shape.teams();
  }
};

struct ForwardArgs {
  Norm norm;
  Tensor shift, sum, y;
};

template <bool kWide>
__global__ void __launch_bounds__(kMostThreads) layer_norm_forward(const ForwardArgs a) {
  const Norm& norm = a.norm;
  const Walker<kWide> walk(norm.shape);
  const int sample = walk.sample;
  Eight factor{}, offset{}, gate{}, x{};
  const auto load_constants = [&](int channel) {
    const Eight bias = norm.bias.get_or(0, 0, channel), gain = norm.gain(sample, channel),
                shift = a.shift.get_or(0, sample, channel);
    factor = norm.factor(sample, channel);
    offset = Eight::of([&](int i) { return fmaf(bias[i], gain[i], shift[i]); });
    gate = norm.gate.get_or(1, sample, channel);
  };
  // The next row is always on its way.
  Raw next_x{}, next_branch{};
  const auto fetch = [&](int row, int channel) {
    next_x = norm.x.fetch(sample, row, channel),
    next_branch = norm.branch.fetch(sample, row, channel);
  };
  const auto take = [&](int row, int channel, bool writes) {
    if (kWide) load_constants(channel), fetch(row, channel);
    x = next_x.widen(norm.x.dtype);
    if (!norm.branch) return;
    const Eight branch = next_branch.widen(norm.branch.dtype);
    const Raw sum = a.sum.round(Eight::of([&](int i) { return fmaf(gate[i], branch[i], x[i]); }));
    if (writes) a.sum.put(sample, row, channel, sum);
    x = sum.widen(a.sum.dtype);
  };
  if (!kWide)
    walk.each(walk.first_row,
              [&](int channel) { fetch(walk.first_row, channel), load_constants(channel); });

#pragma unroll 1
  for (int row = walk.first_row, stop = walk.stop(); row < stop; row += norm.shape.teams()) {
    float total = 0;
    walk.each(row, [&](int channel) {
      take(row, channel, true);
#pragma unroll
      for (int i = 0; i < 8; ++i) total += x[i];
    });
    if (const int next = row + norm.shape.teams(); !kWide && next < stop)
      walk.each(next, [&](int channel) { fetch(next, channel); });

    // The second pass also corrects the mean, so that a large one costs no digits.
    const float rough = norm.shape.mean_of({total}, 0).x * !norm.rms;
    float2 sums{};
    walk.each(row, [&](int channel) {
      if (kWide) take(row, channel, false);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float distance = channel + i < norm.shape.channels ? x[i] - rough : 0;
        sums = {sums.x + distance, fmaf(distance, distance, sums.y)};
      }
    });
    sums = norm.shape.mean_of(sums, 1);
    const float correction = norm.rms ? 0 : sums.x, mean = rough + correction;
    const float variance = fmaf(-correction, correction, sums.y),
                rstd = rsqrtf((variance < 0 ? 0 : variance) + norm.eps);

    walk.each(row, [&](int channel) {
      if (kWide) take(row, channel, false);
      if (channel == 0 && norm.stats)
        norm.stats.element<float>(sample, row, 0) = mean,
                                               norm.stats.element<float>(sample, row, 1) = rstd;
      const Eight z =
          Eight::of([&](int i) { return fmaf((x[i] - mean) * rstd, factor[i], offset[i]); });
      a.y.put(sample, row, channel, a.y.round(norm.rotated(z, row, channel, false)));
    });
  }
}

// Keeps the compiler from holding every tensor's address in registers through a loop.
HT_DEVICE int unhoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

struct BackwardArgs {
  Norm norm;
  Tensor dy, dsum, dx, dbranch;
  float* sums;  // [samples, runs, teams, kChannelSums, padded], or null; starts at zero if wide
};

template <bool kWide>
__global__ void __launch_bounds__(kMostThreads) layer_norm_backward(const BackwardArgs a) {
  const Norm& norm = a.norm;
  const Walker<kWide> walk(norm.shape);
  const int teams = norm.shape.teams();
  Eight factor{}, n{}, dz{}, sums[kChannelSums] = {};
  const auto flush = [&](int channel) {
    if (a.sums == nullptr) return;
    float* own = a.sums +
                 (int64_t{blockIdx.x} * teams + threadIdx.x / norm.shape.team) * kChannelSums *
                     norm.shape.padded +
                 channel;
#pragma unroll
    for (int i = 0; i < 2 * kChannelSums; ++i) {
      auto& to = *reinterpret_cast<float4*>(own + i / 2 * norm.shape.padded + i % 2 * 4);
      const float4 so_far = kWide ? to : float4{};
      float* four = sums[i / 2].at + i % 2 * 4;
      to = {so_far.x + four[0], so_far.y + four[1], so_far.z + four[2], so_far.w + four[3]};
      four[0] = four[1] = four[2] = four[3] = 0;
    }
  };
  if (!kWide) walk.each(0, [&](int channel) { factor = norm.factor(walk.sample, channel); });

#pragma unroll 1
  for (int row = walk.first_row, stop = walk.stop(), turn = 0; row < stop;
       row += teams, turn ^= 1) {
    const int sample = kWide ? walk.sample : unhoisted(walk.sample);
    float rstd = 0;
    Raw dsum{}, branch{};
    const auto take = [&](int channel) {
      const Raw raw_x = norm.x.fetch(sample, row, channel),
                raw_dy = a.dy.fetch(sample, row, channel);
      dsum = a.dsum.fetch(sample, row, channel), branch = norm.branch.fetch(sample, row, channel);
      if (kWide) factor = norm.factor(sample, channel);
      const float mean = norm.stats.element<float>(sample, row, 0);
      rstd = norm.stats.element<float>(sample, row, 1);
      const Eight x = raw_x.widen(norm.x.dtype);
      n = Eight::of([&](int i) { return (x[i] - mean) * rstd; });
      dz = norm.rotated(raw_dy.widen(a.dy.dtype), row, channel, true);
    };
    float2 line{};  // the level and the slope of dn over n. Padding has a dz of 0.
    walk.each(row, [&](int channel) {
      take(channel);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        line = {fmaf(dz[i], factor[i], line.x), fmaf(dz[i] * factor[i], n[i], line.y)};
    });
    line = norm.shape.mean_of(line, turn);
    if (norm.rms) line.x = 0;

    walk.each(row, [&](int channel) {
      if (kWide) take(channel);
      const Eight others = dsum.widen(a.dsum.dtype), branches = branch.widen(norm.branch.dtype);
      const Eight dx = Eight::of([&](int i) {
        return fmaf(fmaf(-line.y, n[i], fmaf(dz[i], factor[i], -line.x)), rstd, others[i]);
      });
      if (a.dx) a.dx.put(sample, row, channel, a.dx.round(dx));
      if (a.dbranch) {
        const Eight gate = norm.gate.get_or(1, sample, channel);
        a.dbranch.put(sample, row, channel,
                      a.dbranch.round(Eight::of([&](int i) { return dx[i] * gate[i]; })));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[kOfDz].at[i] += dz[i];
        sums[kOfDzTimesN].at[i] = fmaf(dz[i], n[i], sums[kOfDzTimesN][i]);
        sums[kOfGate].at[i] = fmaf(dx[i], branches[i], sums[kOfGate][i]);
      }
      if (kWide) flush(channel);
    });
  }
  if (!kWide) walk.each(0, flush);
}

constexpr int kFinishLanes = 16;

struct FinishArgs {
  const float* sums;
  float* by_sample;  // [samples, 2, padded]: each one's part of dbias and dweight
  Strided<1> weight, bias, dweight, dbias;
  Strided<2> scale, dgate, dscale, dshift;
  int samples, parts, channels, padded;
};

// A block adds the parts of 32 channels of one sample, kFinishLanes of them side by side.
__global__ void __launch_bounds__(32 * kFinishLanes) layer_norm_sample_sums(const FinishArgs a) {
  __shared__ float by_lane[kChannelSums][kFinishLanes][32];
  uint32_t sample = blockIdx.x;
  const int channel = take_digit(sample, ceil_div(a.channels, 32)) * 32 + lane_id(),
            lane = threadIdx.x / 32;
  float total[kChannelSums] = {};
#pragma unroll 4
  for (int part = lane; part < a.parts && channel < a.channels; part += kFinishLanes)
    for (int which = 0; which < kChannelSums; ++which)
      total[which] +=
          a.sums[((int64_t{sample} * a.parts + part) * kChannelSums + which) * a.padded + channel];
  for (int which = 0; which < kChannelSums; ++which) by_lane[which][lane][lane_id()] = total[which];
  __syncthreads();
  if (lane != 0 || channel >= a.channels) return;
  for (int other = 1; other < kFinishLanes; ++other)
    for (int which = 0; which < kChannelSums; ++which)
      total[which] += by_lane[which][other][lane_id()];
  const float weight = a.weight ? a.weight.get(channel) : 1,
              bias = a.bias ? a.bias.get(channel) : 0;
  const float gain = a.scale ? 1 + a.scale.get(sample, channel) : 1;
  if (a.dgate) a.dgate.set(total[kOfGate], sample, channel);
  if (a.dshift) a.dshift.set(total[kOfDz], sample, channel);
  if (a.dscale)
    a.dscale.set(fmaf(weight, total[kOfDzTimesN], bias * total[kOfDz]), sample, channel);
  for (int which = 0; which < 2; ++which)
    a.by_sample[(int64_t{sample} * 2 + which) * a.padded + channel] = gain * total[which];
}

__global__ void __launch_bounds__(128) layer_norm_batch_sums(const FinishArgs a) {
  const int channel = blockIdx.x * 128 + threadIdx.x;
  if (channel >= a.channels) return;
  float dbias = 0, dweight = 0;
#pragma unroll 8
  for (int64_t sample = 0; sample < a.samples; ++sample) {
    dbias += a.by_sample[(sample * 2 + kOfDz) * a.padded + channel];
    dweight += a.by_sample[(sample * 2 + kOfDzTimesN) * a.padded + channel];
  }
  if (a.dbias) a.dbias.set(dbias, channel);
  if (a.dweight) a.dweight.set(dweight, channel);
}

// A table whose period is not whole vectors is repeated along the whole row.
View rotation_table(Launcher& on, const View& table, int64_t channels) {
  if (!table || table.shape[1] % 8 == 0) return readable(on, table);
  const View whole = on.scratch(table.dtype, std::array{table.shape[0], round_up(channels, 8)});
  View periods = whole.widened(1);
  periods.shape = {table.shape[0], channels / table.shape[1], table.shape[1]};
  periods.strides[1] = table.shape[1];
  on.clear(whole);
  copy(on, table.widened(1).broadcast_to(periods.dims(), "x"), periods);
  return whole;
}

Norm staged(Launcher& on, const LayerNorm& op, const Geometry& shape) {
  const auto in = [&](const View& view) { return Tensor(readable(on, view)); };
  const View cos = rotation_table(on, op.cos, op.channels()),
             sin = rotation_table(on, op.sin, op.channels());
  return {shape,
          in(op.x),
          in(op.branch),
          in(op.gate),
          in(op.weight),
          in(op.bias),
          in(op.scale),
          cos,
          sin,
          op.stats,
          static_cast<int>(op.rows_a_position()),
          static_cast<int>(cos.shape[1]),
          op.desc.eps,
          op.desc.rms != 0};
}

void run(Launcher& on, const LayerNorm& op) {
  const Geometry shape(op, 4, 1 << 20);
  const View sum = writable(on, op.sum), y = writable(on, op.y);
  const Work work(on, "layer_norm", bytes_held({op.x, op.branch, sum, y, op.stats}));
  on.launch(shape.is_wide() ? layer_norm_forward<true> : layer_norm_forward<false>,
            op.samples() * shape.runs, shape.threads,
            {staged(on, op, shape), readable(on, op.shift), sum, y});
  write_back(on, sum, op.sum);
  write_back(on, y, op.y);
}

void run(Launcher& on, const LayerNormBackward& op) {
  const LayerNorm& norm = op.norm;
  const Geometry shape(norm, 8, 256);
  const int parts = shape.runs * shape.teams(), samples = narrow(norm.samples(), "the batch");
  const View dx = writable(on, op.dx), dbranch = writable(on, op.dbranch);
  const View sums = op.needs_sums()
                        ? on.scratch(DType::f32, std::array<int64_t, 4>{samples, parts,
                                                                        kChannelSums, shape.padded})
                        : View{};
  if (sums && shape.is_wide()) on.clear(sums);
  const Work work(on, "layer_norm",
                  bytes_held({norm.x, norm.branch, norm.stats, op.dy, op.dsum, dx, dbranch}) +
                      2 * bytes_held(sums));
  on.launch(shape.is_wide() ? layer_norm_backward<true> : layer_norm_backward<false>,
            norm.samples() * shape.runs, shape.threads,
            {staged(on, norm, shape), readable(on, op.dy), readable(on, op.dsum), dx, dbranch,
             reinterpret_cast<float*>(sums.data)});
  write_back(on, dx, op.dx);
  write_back(on, dbranch, op.dbranch);
  if (!sums) return;
  const FinishArgs args{reinterpret_cast<float*>(sums.data),
                        on.reserve<float>(norm.samples() * 2 * shape.padded),
                        norm.weight,
                        norm.bias,
                        op.dweight,
                        op.dbias,
                        norm.scale,
                        op.dgate,
                        op.dscale,
                        op.dshift,
                        samples,
                        parts,
                        shape.channels,
                        shape.padded};
  on.launch(layer_norm_sample_sums, norm.samples() * ceil_div(shape.channels, 32),
            32 * kFinishLanes, args);
  if (op.dweight || op.dbias)
    on.launch(layer_norm_batch_sums, ceil_div(shape.channels, 128), 128, args);
}

HT_RUN_ON_GPU(LayerNorm);
HT_RUN_ON_GPU(LayerNormBackward);

}  // namespace
}  // namespace ht::cuda

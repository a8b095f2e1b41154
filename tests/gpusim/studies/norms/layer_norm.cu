// LayerNorm and RMSNorm with adaLN modulation, forward and backward, bf16, sm_80 and later.
//
// Maths    y = (x - mean) * rstd * (1 + scale) + shift, with x [N, tokens, C] and scale, shift [N,
// C].
//          RMSNorm has mean = 0. The variance is a second pass over the centred row, held in
//          registers.
// Tile     Block (threads of a row, rows side by side). Thread t keeps vectors t, t + blockDim.x,
// ...
//          Backward, a block walks a chunk of rows and keeps its dscale and dshift in registers;
//          a second kernel adds up the chunks.
// Order    A row's sums follow from C alone; dscale and dshift from C and the token count.
// Assumes  C % 8 == 0 and C <= 8192.
#include <bit>

#include "common.cuh"

using Vector = Pack<bf16>;
constexpr int kSize = Vector::kSize, kForwardVectors = 3, kBackwardVectors = 2, kStages = 2;
constexpr float kEpsilon = 1e-6f;

struct Shape {
  int samples, tokens, channels;
};

__device__ __forceinline__ void add(float4& sum, float4 next) {
  sum.x += next.x, sum.y += next.y, sum.z += next.z, sum.w += next.w;
}

// Replaces each value by its sum over the threads of the row. The whole block must call it, with
// `turn` alternating between 0 and 1, which is what lets one barrier a call suffice.
template <int kCount>
__device__ __forceinline__ void row_sum(float (&values)[kCount], int turn) {
  __shared__ float warps[2][16][kCount];
  for (float& value : values) value = team_sum(value, min(blockDim.x, 32));
  if (blockDim.x <= 32) return;
  const int count = blockDim.x / 32;
  float(*row)[kCount] = warps[turn] + threadIdx.y * count;
  if (threadIdx.x % 32 == 0)
    for (int i = 0; i < kCount; ++i) row[threadIdx.x / 32][i] = values[i];
  __syncthreads();
  for (int i = 0; i < kCount; ++i) values[i] = row[0][i];
#pragma unroll 4
  for (int warp = 1; warp < count; ++warp)
    for (int i = 0; i < kCount; ++i) values[i] += row[warp][i];
}

// Grid: (row groups, samples). Saves (mean, rstd) for each row.
template <bool kCentre>
__global__ void __launch_bounds__(384)
    norm_forward(const bf16* __restrict__ x, const bf16* __restrict__ scale,
                 const bf16* __restrict__ shift, bf16* __restrict__ y,
                 float2* __restrict__ statistics, Shape shape) {
  const int token = blockIdx.x * blockDim.y + threadIdx.y, first = threadIdx.x * kSize,
            step = blockDim.x * kSize;
  const int64_t row = int64_t{shape.tokens} * blockIdx.y + min(token, shape.tokens - 1);
  const float share = __fdividef(1, shape.channels);
  auto inside = [&](int k) { return first + k * step < shape.channels; };
  x += row * shape.channels + first, y += row * shape.channels + first;
  scale += blockIdx.y * shape.channels + first, shift += blockIdx.y * shape.channels + first;

  Vector held[kForwardVectors], gain[kForwardVectors], offset[kForwardVectors];
#pragma unroll
  for (int k = 0; k < kForwardVectors; ++k)
    held[k] = inside(k) ? Vector::load(x + k * step) : Vector{};
#pragma unroll
  for (int k = 0; k < kForwardVectors; ++k)
    if (inside(k))
      gain[k] = Vector::load(scale + k * step), offset[k] = Vector::load(shift + k * step);

  float mean = 0;
  if constexpr (kCentre) {
    float sum[1] = {};
#pragma unroll
    for (const Vector& vector : held) {
      float part = 0;
      for (int i = 0; i < kSize; ++i) part += vector[i];
      sum[0] += part;
    }
    row_sum(sum, 0);
    mean = sum[0] / shape.channels;  // a true division, so that a constant row has an exact mean
  }
  float squares[1] = {};
#pragma unroll
  for (int k = 0; k < kForwardVectors; ++k) {
    float part = 0;
    for (int i = 0; i < kSize; ++i) part = fmaf(held[k][i] - mean, held[k][i] - mean, part);
    if (inside(k)) squares[0] += part;
  }
  row_sum(squares, 1);
  const float rstd = rsqrtf(fmaf(squares[0], share, kEpsilon));

  if (token >= shape.tokens) return;
  if (threadIdx.x == 0) statistics[row] = {mean, rstd};
#pragma unroll
  for (int k = 0; k < kForwardVectors; ++k) {
    if (!inside(k)) continue;
    float out[kSize];
    for (int i = 0; i < kSize; ++i)
      out[i] = fmaf(held[k][i] - mean, fmaf(gain[k][i], rstd, rstd), offset[k][i]);
    Vector::round(out).store(y + k * step);
  }
}

// Grid: (chunks, samples). partials[N, chunks, 2, C] = a chunk's dscale, then its dshift.
// Each thread streams its own vectors of x and dy through a private ring of kStages rows in shared
// memory, which needs no barrier. The same memory then serves to add up the rows side by side.
template <bool kCentre>
__global__ void __launch_bounds__(512)
    norm_backward(const bf16* __restrict__ x, const bf16* __restrict__ dy,
                  const bf16* __restrict__ scale, const float2* __restrict__ statistics,
                  bf16* __restrict__ dx, float* __restrict__ partials, Shape shape, int chunk) {
  extern __shared__ Vector ring[];
  const int threads = blockDim.x * blockDim.y, thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int first = threadIdx.x * kSize, step = blockDim.x * kSize,
            rows = min(chunk, shape.tokens - blockIdx.x * chunk);
  const int64_t first_row = int64_t{shape.tokens} * blockIdx.y + blockIdx.x * chunk;
  const float share = __fdividef(1, shape.channels);
  auto inside = [&](int k) { return first + k * step < shape.channels; };
  auto slot = [&](int stage, int k, int tensor) {
    return ring + ((stage * kBackwardVectors + k) * 2 + tensor) * threads + thread;
  };
  x += first_row * shape.channels, dy += first_row * shape.channels,
      dx += first_row * shape.channels;

  auto fetch = [&](int stage, int row) {
#pragma unroll
    for (int k = 0; k < kBackwardVectors; ++k) {
      const bool live = row < rows && inside(k);
      const int64_t at = live ? int64_t{row} * shape.channels + first + k * step : 0;
      copy16_or_zero_async(slot(stage, k, 0), x + at, live);
      copy16_or_zero_async(slot(stage, k, 1), dy + at, live);
    }
    commit_copies();
  };
  auto statistics_of = [&](int row) { return row < rows ? statistics[first_row + row] : float2{}; };
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage, threadIdx.y + stage * blockDim.y);
  float2 next = statistics_of(threadIdx.y);

  Vector gain[kBackwardVectors];
#pragma unroll
  for (int k = 0; k < kBackwardVectors; ++k)
    gain[k] =
        inside(k) ? Vector::load(scale + blockIdx.y * shape.channels + first + k * step) : Vector{};

  float column_sums[2][kBackwardVectors][kSize] = {};
  for (int turn = 0; turn * blockDim.y < rows; ++turn) {
    const int row = turn * blockDim.y + threadIdx.y;
    const float mean = kCentre ? next.x : 0, rstd = next.y;
    fetch((turn + kStages - 1) % kStages, row + (kStages - 1) * blockDim.y);
    next = statistics_of(row + blockDim.y);
    wait_for_copies<kStages - 1>();

    float normal[kBackwardVectors][kSize], slope[kBackwardVectors][kSize], sums[1 + kCentre] = {};
#pragma unroll
    for (int k = 0; k < kBackwardVectors; ++k) {
      const Vector value = *slot(turn % kStages, k, 0), upstream = *slot(turn % kStages, k, 1);
      for (int i = 0; i < kSize; ++i) {
        normal[k][i] = (value[i] - mean) * rstd;
        slope[k][i] = fmaf(upstream[i], gain[k][i], upstream[i]);
        sums[0] = fmaf(slope[k][i], normal[k][i], sums[0]);
        if constexpr (kCentre) sums[1] += slope[k][i];
        column_sums[0][k][i] = fmaf(upstream[i], normal[k][i], column_sums[0][k][i]);
        column_sums[1][k][i] += upstream[i];
      }
    }
    row_sum(sums, turn % 2);
    const float tilt = -sums[0] * share * rstd, level = kCentre ? -sums[kCentre] * share * rstd : 0;
#pragma unroll
    for (int k = 0; k < kBackwardVectors; ++k) {
      float out[kSize];
      for (int i = 0; i < kSize; ++i)
        out[i] = fmaf(slope[k][i], rstd, fmaf(normal[k][i], tilt, level));
      const Vector packed = Vector::round(out);
      if (row < rows && inside(k))
        packed.store(dx + int64_t{row} * shape.channels + first + k * step);
    }
  }

  wait_for_copies<0>();
  __syncthreads();
  static_assert(kStages >= 2, "the table needs two stages' room");
  float4* table = reinterpret_cast<float4*>(ring);  // [rows side by side, 2, C / 4]
  const int quads = 2 * shape.channels / 4;
#pragma unroll
  for (int which = 0; which < 2; ++which)
    for (int k = 0; k < kBackwardVectors; ++k)
      for (int i = 0; i < kSize; i += 4) {
        const float* sum = column_sums[which][k] + i;
        if (inside(k))
          table[threadIdx.y * quads + (which * shape.channels + first + k * step + i) / 4] = {
              sum[0], sum[1], sum[2], sum[3]};
      }
  __syncthreads();
  float4* out =
      reinterpret_cast<float4*>(partials) + (int64_t{gridDim.x} * blockIdx.y + blockIdx.x) * quads;
  for (int quad = thread; quad < quads; quad += threads) {
    float4 sum = table[quad];
    for (int row = 1; row < blockDim.y; ++row) add(sum, table[row * quads + quad]);
    out[quad] = sum;
  }
}

// sums[N, columns] = partials[N, chunks, columns] over the chunks. Block (8, 32), for 32 columns.
__global__ void sum_chunks(const float* __restrict__ partials, float* __restrict__ sums, int chunks,
                           int columns) {
  constexpr int kDepth = 8;
  __shared__ __align__(16) float table[32][32];
  const int column = blockIdx.x * 32 + threadIdx.x * 4;
  float4 sum = {};
  for (int first = threadIdx.y; first < chunks && column < columns; first += 32 * kDepth) {
    float4 held[kDepth] = {};
#pragma unroll
    for (int u = 0; u < kDepth; ++u)
      if (const int chunk = first + 32 * u; chunk < chunks)
        held[u] = *reinterpret_cast<const float4*>(
            partials + (int64_t{chunks} * blockIdx.y + chunk) * columns + column);
    for (float4 next : held) add(sum, next);
  }
  reinterpret_cast<float4*>(table[threadIdx.y])[threadIdx.x] = sum;
  __syncthreads();
  const int thread = threadIdx.y * 8 + threadIdx.x;
  if (thread >= 32 || blockIdx.x * 32 + thread >= columns) return;
  float result = 0;
  for (int row = 0; row < 32; ++row) result += table[row][thread];
  sums[int64_t{columns} * blockIdx.y + blockIdx.x * 32 + thread] = result;
}

// ---- Launches ----

// A row takes a power of two of threads up to a warp, and whole warps beyond that.
dim3 block_for(int channels, int vectors_per_thread, int threads_wanted) {
  const unsigned needed = ceil_div(channels, kSize * vectors_per_thread);
  const int per_row = needed > 32 ? ceil_div(needed, 32u) * 32 : std::bit_ceil(needed);
  return dim3(per_row, std::max(1, threads_wanted / per_row));
}

dim3 backward_block(const Shape& s) { return block_for(s.channels, kBackwardVectors, 256); }

// At most 256 chunks a sample, one wave of blocks, but never so short that the partials outweigh
// the rows.
int chunk_for(const Shape& s) {
  const int side_by_side = backward_block(s).y;
  return side_by_side * std::max(8, ceil_div(s.tokens, 256 * side_by_side));
}

template <bool kCentre>
struct Problem {
  Shape shape;
  int chunks;
  Buffer<bf16> x, dy, y, dx, scale, shift;
  Buffer<float2> statistics;
  Buffer<float> partials, dmodulation;  // the latter [N, 2, C]: dscale, dshift

  explicit Problem(Shape s, int copies = 1)
      : shape(s),
        chunks(ceil_div(s.tokens, chunk_for(s))),
        x(int64_t{s.samples} * s.tokens * s.channels, copies),
        dy(x.size(), copies),
        y(x.size(), copies),
        dx(x.size(), copies),
        scale(s.samples * s.channels),
        shift(scale.size()),
        statistics(s.samples * s.tokens, copies),
        partials(2 * chunks * scale.size()),
        dmodulation(2 * scale.size()) {
    x.fill_normal(1, 0.5f, 2), dy.fill_normal(2), scale.fill_normal(3, 0, 0.3f),
        shift.fill_normal(4);
  }

  void forward(int i, cudaStream_t stream) {
    const dim3 block = block_for(shape.channels, kForwardVectors, 64),
               grid(ceil_div<int>(shape.tokens, block.y), shape.samples);
    norm_forward<kCentre><<<grid, block, 0, stream>>>(x.get(i), scale.get(), shift.get(), y.get(i),
                                                      statistics.get(i), shape);
  }

  void backward(int i, cudaStream_t stream) {
    const dim3 block = backward_block(shape);
    const int bytes = kStages * kBackwardVectors * 2 * block.x * block.y * sizeof(Vector),
              columns = 2 * shape.channels;
    CUDA_OK(cudaFuncSetAttribute(norm_backward<kCentre>,
                                 cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    norm_backward<kCentre><<<dim3(chunks, shape.samples), block, bytes, stream>>>(
        x.get(i), dy.get(i), scale.get(), statistics.get(i), dx.get(i), partials.get(), shape,
        chunk_for(shape));
    sum_chunks<<<dim3(ceil_div(columns, 32), shape.samples), dim3(8, 32), 0, stream>>>(
        partials.get(), dmodulation.get(), chunks, columns);
  }

  void run() { forward(0, nullptr), backward(0, nullptr); }
};

// ---- Checks ----

template <bool kCentre>
void expect_last_sample_alone_is_equal(const Problem<kCentre>& p) {
  Problem<kCentre> alone({1, p.shape.tokens, p.shape.channels});
  alone.x.copy_from(p.x.tail(alone.x.size())), alone.dy.copy_from(p.dy.tail(alone.dy.size()));
  alone.scale.copy_from(p.scale.tail(alone.scale.size())),
      alone.shift.copy_from(p.shift.tail(alone.shift.size()));
  alone.run();
  expect(same_as_tail(alone.y, p.y) && same_as_tail(alone.dx, p.dx) &&
             same_as_tail(alone.dmodulation, p.dmodulation),
         "a sample alone equals that sample in a batch");
}

template <bool kCentre>
void check(Problem<kCentre>& p) {
  p.run();
  const Shape s = p.shape;
  Buffer<double> y(p.x.size()), dx(p.x.size()), dmodulation(p.dmodulation.size());
  dmodulation.zero();
  const bf16 *x = p.x.get(), *dy = p.dy.get(), *scale = p.scale.get(), *shift = p.shift.get();
  double *want_y = y.get(), *want_dx = dx.get(), *want_dmodulation = dmodulation.get();
  for_each(int64_t{s.samples} * s.tokens, [=] __device__(int64_t row) {
    const int64_t n = s.channels, at = row * n, sample = row / s.tokens;
    double mean = 0, variance = 0, level = 0, tilt = 0;
    for (int c = 0; kCentre && c < n; ++c) mean += float(x[at + c]);
    mean /= n;
    for (int c = 0; c < n; ++c) variance += (float(x[at + c]) - mean) * (float(x[at + c]) - mean);
    const double rstd = 1 / sqrt(variance / n + kEpsilon);
    for (int pass = 0; pass < 2; ++pass)
      for (int c = 0; c < n; ++c) {
        const double normal = (float(x[at + c]) - mean) * rstd,
                     gain = 1.0 + float(scale[sample * n + c]), upstream = float(dy[at + c]);
        if (pass == 0) {
          level += kCentre * upstream * gain, tilt += upstream * gain * normal;
          atomicAdd(want_dmodulation + 2 * sample * n + c, upstream * normal);
          atomicAdd(want_dmodulation + (2 * sample + 1) * n + c, upstream);
        } else {
          want_y[at + c] = normal * gain + float(shift[sample * n + c]);
          want_dx[at + c] = rstd * (upstream * gain - (level + normal * tilt) / n);
        }
      }
  });
  const double errors[] = {relative_error(p.y, y), relative_error(p.dx, dx),
                           relative_error(p.dmodulation, dmodulation)};
  std::printf("%s %dx%dx%d: error y %.2e dx %.2e dscale and dshift %.1e\n",
              kCentre ? "layer_norm" : "rms_norm", s.samples, s.tokens, s.channels, errors[0],
              errors[1], errors[2]);
  expect(errors[0] < 2.5e-3 && errors[1] < 2.5e-3 && errors[2] < 1e-5, "matches fp64");
  expect_last_sample_alone_is_equal(p);
}

template <bool kCentre>
void study(Cases& cases) {
  for (Shape shape :
       {Shape{1, 1, 64}, {2, 777, 8}, {2, 37, 320}, {2, 21, 1160}, {1, 9, 2240}, {1, 3, 8192}})
    add_case(cases, [&] {
      Problem<kCentre> p(shape);
      check(p);
    });
}

int main(int argc, char** argv) {
  Cases cases(argc, argv);
  study<true>(cases);
  study<false>(cases);
  return cases.exit_status();
}

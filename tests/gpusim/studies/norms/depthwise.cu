// Depthwise 3x3 stride-1 convolution with bias on NHWC bf16, and its gradients, sm_80 and later.
//
// Maths    y[n,p,q,c] = bias[c] + sum over r,s of x[n, p + r - pad_top, q + s - pad_left, c] *
//          w[c,r,s].
//          The data gradient is the same kernel on dy, with the taps reversed and paddings of 2 -
//          pad.
// Tile     8x16 pixels by 128 channels per block of 128 threads. A warp spans the channels, four a
//          thread; it takes four columns and walks down, unpacking each input once for all its
//          taps.
// Layout   cp.async stages the 10x18 patch (46,080 B) and makes the padding; the weight gradient
//          stages its dy tile too (78,848 B in all). No swizzle: a warp reads 256 bytes in a row.
// Order    An output adds the bias, then the taps in row-major order, wherever it lies. The weight
//          gradient adds fixed strips of 64x16 pixels in order: repeatable, but not across cuts
//          into bands.
// Assumes  C % 8 == 0; paddings of 0 to 2 on each side; samples * ceil(P / 8) <= 65535.
#include "common.cuh"

using Quad = Pack<bf16, 8>;
constexpr int kSize = Quad::kSize, kTaps = 9;
constexpr int kRows = 8, kColumns = 16, kChannels = 128, kOwnColumns = 4;
constexpr int kWarps = kColumns / kOwnColumns, kThreads = 32 * kWarps;
constexpr int kPatchSize = (kRows + 2) * (kColumns + 2) * kChannels,
              kTileSize = kRows * kColumns * kChannels;
constexpr int kStripRows = 64, kSums = kTaps + 1;
static_assert(kChannels == 32 * kSize && kStripRows % kRows == 0);

struct Extent {
  int height, width;
};

struct Shape {
  int samples, channels;
  Extent in, out;  // the bottom and right paddings follow from these
  int pad_top, pad_left;

  Shape transposed() const { return {samples, channels, out, in, 2 - pad_top, 2 - pad_left}; }
};

// Starts copying [kHeight, kWidth, kChannels] from pixel (top, left) of `image`, with zeros for
// whatever lies outside. The channels are those of blockIdx.x.
template <int kHeight, int kWidth>
__device__ __forceinline__ void stage(bf16* to, const bf16* image, Extent extent, int channels,
                                      int top, int left) {
  constexpr int kVectors = kChannels / 8;
  const int offset = threadIdx.x % kVectors * 8, channel = blockIdx.x * kChannels + offset;
  const int64_t pitch = int64_t{extent.width} * channels;
  for (int column = threadIdx.x / kVectors; column < kWidth; column += kThreads / kVectors) {
    const bool column_inside = channel < channels && unsigned(left + column) < extent.width;
    int64_t at = top * pitch + int64_t{left + column} * channels + channel;
#pragma unroll
    for (int row = 0; row < kHeight; ++row, at += pitch) {
      const bool inside = column_inside && unsigned(top + row) < extent.height;
      copy16_or_zero_async(to + (row * kWidth + column) * kChannels + offset,
                           inside ? image + at : image, inside);
    }
  }
}

__device__ __forceinline__ void wait_for_staging() {
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
}

// Grid: (channel tiles, column tiles, samples * row tiles). `bias` may be null.
template <bool kReverseTaps>
__global__ void __launch_bounds__(kThreads)
    convolve(const bf16* __restrict__ x, const bf16* __restrict__ weight,
             const bf16* __restrict__ bias, bf16* __restrict__ y, Shape shape) {
  __shared__ __align__(16) bf16 patch[kPatchSize];
  const int row_tiles = ceil_div(shape.out.height, kRows), top = blockIdx.z % row_tiles * kRows;
  const int64_t sample = blockIdx.z / row_tiles;
  stage<kRows + 2, kColumns + 2>(
      patch, x + sample * shape.in.height * shape.in.width * shape.channels, shape.in,
      shape.channels, top - shape.pad_top, blockIdx.y * kColumns - shape.pad_left);

  // Four channels' weights are 36 consecutive numbers. They arrive while the patch does.
  const int own_channel = threadIdx.x % 32 * kSize, own_column = threadIdx.x / 32 * kOwnColumns;
  const int channel = blockIdx.x * kChannels + own_channel,
            left = blockIdx.y * kColumns + own_column;
  const int valid_channel = min(channel, shape.channels - kSize);
  float taps[kTaps][kSize];
#pragma unroll
  for (int k = 0; k < kTaps; ++k) {
    const Quad quad = Quad::load(weight + valid_channel * kTaps + k * kSize);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const int tap = (k * kSize + i) % kTaps;
      taps[kReverseTaps ? kTaps - 1 - tap : tap][(k * kSize + i) / kTaps] = quad[i];
    }
  }
  const Quad start = bias ? Quad::load(bias + valid_channel) : Quad{};
  wait_for_staging();
  if (channel >= shape.channels) return;

  // Patch row r feeds output rows r, r - 1 and r - 2, whose sums take turns in three sets of
  // registers.
  y += ((sample * shape.out.height + top) * shape.out.width + left) * shape.channels + channel;
  float sums[3][kOwnColumns][kSize];
#pragma unroll
  for (int r = 0; r < kRows + 2; ++r) {
    Quad in[kOwnColumns + 2];
#pragma unroll
    for (int j = 0; j < kOwnColumns + 2; ++j)
      in[j] = Quad::load(patch + (r * (kColumns + 2) + own_column + j) * kChannels + own_channel);
#pragma unroll
    for (int j = 0; j < kOwnColumns; ++j) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        sums[r % 3][j][i] = start[i];
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap)
          if (const int p = r - tap / 3; p >= 0 && p < kRows)
            sums[p % 3][j][i] = fmaf(in[j + tap % 3][i], taps[tap][i], sums[p % 3][j][i]);
      }
      if (r < 2) continue;
      const Quad out = Quad::round(sums[(r - 2) % 3][j]);
      if (top + r - 2 < shape.out.height && left + j < shape.out.width)
        out.store(y + j * shape.channels);
    }
    if (r >= 2) y += int64_t{shape.out.width} * shape.channels;
  }
}

// partials[strip, 9 taps and the bias, C]. Grid: (channel tiles, column tiles, samples * strips
// down).
__global__ void __launch_bounds__(kThreads)
    weight_partials(const bf16* __restrict__ x, const bf16* __restrict__ dy,
                    float* __restrict__ partials, Shape shape) {
  extern __shared__ __align__(16) bf16 patch[];
  bf16* tile = patch + kPatchSize;
  const int strips = ceil_div(shape.out.height, kStripRows),
            first = blockIdx.z % strips * kStripRows;
  const int64_t sample = blockIdx.z / strips;
  const int own_channel = threadIdx.x % 32 * kSize, warp = threadIdx.x / 32,
            own_column = warp * kOwnColumns;
  x += sample * shape.in.height * shape.in.width * shape.channels;
  dy += sample * shape.out.height * shape.out.width * shape.channels;

  float sums[kSums][kSize] = {};
  for (int top = first; top < min(first + kStripRows, shape.out.height); top += kRows) {
    const int left = blockIdx.y * kColumns;
    stage<kRows + 2, kColumns + 2>(patch, x, shape.in, shape.channels, top - shape.pad_top,
                                   left - shape.pad_left);
    stage<kRows, kColumns>(tile, dy, shape.out, shape.channels, top, left);
    wait_for_staging();

    Quad slopes[3][kOwnColumns];
#pragma unroll
    for (int r = 0; r < kRows + 2; ++r) {
      Quad in[kOwnColumns + 2];
#pragma unroll
      for (int j = 0; j < kOwnColumns + 2; ++j)
        in[j] = Quad::load(patch + (r * (kColumns + 2) + own_column + j) * kChannels + own_channel);
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j) {
        if (r < kRows)
          slopes[r % 3][j] =
              Quad::load(tile + (r * kColumns + own_column + j) * kChannels + own_channel);
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (r < kRows) sums[kTaps][i] += slopes[r % 3][j][i];
#pragma unroll
          for (int tap = 0; tap < kTaps; ++tap)
            if (const int p = r - tap / 3; p >= 0 && p < kRows)
              sums[tap][i] = fmaf(in[j + tap % 3][i], slopes[p % 3][j][i], sums[tap][i]);
        }
      }
    }
    __syncthreads();
  }

  auto* warp_sums = reinterpret_cast<float(*)[kSums][kChannels]>(patch);
#pragma unroll
  for (int k = 0; k < kSums; ++k)
    Pack<float>::round(sums[k]).store(&warp_sums[warp][k][own_channel]);
  __syncthreads();
  static_assert(kThreads == kChannels);
  const int channel = blockIdx.x * kChannels + threadIdx.x;
  if (channel >= shape.channels) return;
  partials += (int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * kSums * shape.channels + channel;
  for (int k = 0; k < kSums; ++k) {
    float sum = 0;
    for (int w = 0; w < kWarps; ++w) sum += warp_sums[w][k][threadIdx.x];
    partials[k * shape.channels] = sum;
  }
}

// Grid: (channel tiles, 9 taps and the bias).
__global__ void weight_merge(const float* __restrict__ partials, float* __restrict__ dweight,
                             float* __restrict__ dbias, int strips, int channels) {
  constexpr int kDepth = 16;
  const int channel = blockIdx.x * blockDim.x + threadIdx.x, k = blockIdx.y;
  if (channel >= channels) return;
  float sum = 0;
  for (int64_t first = 0; first < strips; first += kDepth) {
    float held[kDepth];
#pragma unroll
    for (int u = 0; u < kDepth; ++u)
      held[u] = first + u < strips ? partials[((first + u) * kSums + k) * channels + channel] : 0;
    for (float next : held) sum += next;
  }
  (k < kTaps ? dweight[channel * kTaps + k] : dbias[channel]) = sum;
}

// ---- Launches ----

dim3 grid_for(const Shape& s, int rows) {
  return dim3(ceil_div(s.channels, kChannels), ceil_div(s.out.width, kColumns),
              s.samples * ceil_div(s.out.height, rows));
}

int strip_count(const Shape& s) { return grid_for(s, kStripRows).y * grid_for(s, kStripRows).z; }

void forward(const Shape& s, const bf16* x, const bf16* weight, const bf16* bias, bf16* y,
             cudaStream_t stream) {
  convolve<false><<<grid_for(s, kRows), kThreads, 0, stream>>>(x, weight, bias, y, s);
}

void data_gradient(const Shape& s, const bf16* dy, const bf16* weight, bf16* dx,
                   cudaStream_t stream) {
  convolve<true><<<grid_for(s.transposed(), kRows), kThreads, 0, stream>>>(dy, weight, nullptr, dx,
                                                                           s.transposed());
}

// `partials` holds strip_count(s) * kSums * C floats.
void weight_gradient(const Shape& s, const bf16* x, const bf16* dy, float* partials, float* dweight,
                     float* dbias, cudaStream_t stream) {
  constexpr int kBytes = (kPatchSize + kTileSize) * sizeof(bf16);
  CUDA_OK(
      cudaFuncSetAttribute(weight_partials, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  weight_partials<<<grid_for(s, kStripRows), kThreads, kBytes, stream>>>(x, dy, partials, s);
  weight_merge<<<dim3(ceil_div(s.channels, 128), kSums), 128, 0, stream>>>(
      partials, dweight, dbias, strip_count(s), s.channels);
}

// ---- Checks ----

int64_t size_of(const Shape& s, Extent extent) {
  return int64_t{s.samples} * extent.height * extent.width * s.channels;
}

struct Problem {
  Shape shape;
  Buffer<bf16> x, dx, y, dy, weight, bias;
  Buffer<float> partials, dweight, dbias;

  explicit Problem(Shape s, int copies = 1)
      : shape(s),
        x(size_of(s, s.in), copies),
        dx(x.size(), copies),
        y(size_of(s, s.out), copies),
        dy(y.size(), copies),
        weight(s.channels * kTaps),
        bias(s.channels),
        partials(int64_t{strip_count(s)} * kSums * s.channels),
        dweight(weight.size()),
        dbias(bias.size()) {
    x.fill_normal(1), dy.fill_normal(2), weight.fill_normal(3), bias.fill_normal(4);
  }

  void run_forward(int i, cudaStream_t stream) {
    forward(shape, x.get(i), weight.get(), bias.get(), y.get(i), stream);
  }
  void run_data_gradient(int i, cudaStream_t stream) {
    data_gradient(shape, dy.get(i), weight.get(), dx.get(i), stream);
  }
  void run_weight_gradient(int i, cudaStream_t stream) {
    weight_gradient(shape, x.get(i), dy.get(i), partials.get(), dweight.get(), dbias.get(), stream);
  }
};

// The last sample from output row 3 down, as a band with its halo and no padding on top.
void expect_band_equals_whole(const Problem& p) {
  const Shape s = p.shape;
  const Shape band = {
      1, s.channels, {s.in.height - 3 + s.pad_top, s.in.width}, {s.out.height - 3, s.out.width},
      0, s.pad_left};
  Buffer<bf16> y(size_of(band, band.out));
  forward(band, p.x.tail(size_of(band, band.in)), p.weight.get(), p.bias.get(), y.get(), nullptr);
  expect(same_as_tail(y, p.y), "a band equals the whole");
}

// The reference, in fp64, scatters each product's gradients, so it shares no reversed taps with the
// kernels.
void check(Problem& p) {
  p.run_forward(0, nullptr), p.run_data_gradient(0, nullptr), p.run_weight_gradient(0, nullptr);
  const Shape s = p.shape;
  Buffer<double> y(p.y.size()), dx(p.x.size()), dweight(p.weight.size()), dbias(p.bias.size());
  dx.zero(), dweight.zero(), dbias.zero();
  const bf16 *x = p.x.get(), *dy = p.dy.get(), *weight = p.weight.get(), *bias = p.bias.get();
  double *want_y = y.get(), *want_dx = dx.get(), *want_dweight = dweight.get(),
         *want_dbias = dbias.get();
  for_each(y.size(), [=] __device__(int64_t i) {
    const int64_t c = i % s.channels, pixel = i / s.channels,
                  n = pixel / s.out.width / s.out.height;
    const double slope = float(dy[i]);
    double sum = float(bias[c]);
    for (int tap = 0; tap < 9; ++tap) {
      const int row = pixel / s.out.width % s.out.height + tap / 3 - s.pad_top,
                column = pixel % s.out.width + tap % 3 - s.pad_left;
      if (row < 0 || row >= s.in.height || column < 0 || column >= s.in.width) continue;
      const int64_t at = ((n * s.in.height + row) * s.in.width + column) * s.channels + c;
      sum += double(float(x[at])) * float(weight[c * 9 + tap]);
      atomicAdd(want_dx + at, slope * float(weight[c * 9 + tap]));
      atomicAdd(want_dweight + c * 9 + tap, slope * float(x[at]));
    }
    want_y[i] = sum;
    atomicAdd(want_dbias + c, slope);
  });
  const double errors[] = {relative_error(p.y, y), relative_error(p.dx, dx),
                           relative_error(p.dweight, dweight), relative_error(p.dbias, dbias)};
  std::printf("%dx%dx%dx%d: error y %.2e dx %.2e dweight %.1e dbias %.1e\n", s.samples, s.channels,
              s.in.height, s.in.width, errors[0], errors[1], errors[2], errors[3]);
  expect(errors[0] < 2.5e-3 && errors[1] < 2.5e-3, "y and dx match fp64");
  expect(errors[2] < 1e-5 && errors[3] < 1e-5, "dweight and dbias match fp64");
  if (s.out.height > 3) expect_band_equals_whole(p);
}

int main(int argc, char** argv) {
  Cases cases(argc, argv);
  constexpr Shape kRagged[] = {
      {1, 64, {1, 1}, {1, 1}, 1, 1},      // one pixel
      {1, 136, {9, 17}, {9, 17}, 1, 1},   // one past the tile in every direction
      {1, 8, {70, 35}, {68, 33}, 0, 0},   // no padding, two strips
      {2, 24, {13, 20}, {12, 21}, 1, 2},  // paddings 1, 0, 2, 1
  };
  for (Shape shape : kRagged)
    add_case(cases, [&] {
      Problem problem(shape);
      check(problem);
    });
  return cases.exit_status();
}

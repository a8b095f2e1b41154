// 3x3 convolution, forward and data gradient, bf16, sm_90a.
//
// Maths    Implicit GEMM with output channels as M and pixels as N, in fp32, rounded once:
//          y[k, pixel] = sum over (tap, c) of w[k, tap, c] * x[pixel + tap, c]
//                        + (bias[k] + sample_bias[n, k]) + residual[pixel, k].
// Tile     64 channels by 8 rows by 32 columns, for one warpgroup (m64n256k16). The block's two
//          warpgroups take turns at the tensor cores, so each epilogue hides under the next tile.
//          One warp streams weights, 64 input channels of one tap a step. Another loads a 10x34
//          patch that serves all nine taps: a tap is only an offset in the wgmma descriptor.
//          Where 64 channels fit K badly, the operands swap: 8x8 pixels as M, 96 channels as N.
// Layout   Shared: a pixel is one swizzled 128-byte row, in the order [column][image][row]. So the
//          eight rows of one column are one wgmma row group, and groups are evenly spaced.
// Order    Chunk of channels, frame tap, tap, channel, for every output and every tile shape.
// Assumes  C % 8 == 0, K % 8 == 0, 16-byte-aligned tensors.
#pragma once
#include "harness.cuh"
#include "ptx.cuh"

using namespace ptx;

enum class Kind {
  plain,
  data_gradient,  // reads the forward weights, flipped and transposed, in place
  upsample,       // nearest 2x, then 3x3 with padding 1, from weights made by fold_weights()
  stride2,
};

// nvcc 13.0 writes a broken host stub if a kernel's struct template argument is in a namespace.
struct Config {
  Kind kind = Kind::plain;
  int columns = 32, images = 1;
  int statistics = 0;  // adjacent channels in one GroupNorm partial: 2 or 4; 0 for none
  int chunk = 64;      // input channels a step: 64 or 32; it is part of the summation order
  int channels = 64;   // output channels a tile: 64, or 96 with the operands swapped
};

// x is [batch, frames, height, width, in_channels]; w is [out_channels, depth, 3, 3, in_channels].
struct Shape {
  int batch, height, width, in_channels, out_channels;
  int top = 1, bottom = 1, left = 1, right = 1;
  int frames = 1, depth = 1, front = 0;  // `front` frames of zeros come before the first

  __host__ __device__ static int outputs(Kind kind, int size, int padding) {
    return kind == Kind::upsample ? 2 * size
                                  : (size + padding - 3) / (kind == Kind::stride2 ? 2 : 1) + 1;
  }
  __host__ __device__ int out_height(Kind kind) const {
    return outputs(kind, height, top + bottom);
  }
  __host__ __device__ int out_width(Kind kind) const { return outputs(kind, width, left + right); }
  __host__ __device__ int out_frames() const { return frames + front - depth + 1; }
};

struct Tensors {
  const bf16 *x, *w;
  bf16* y;
  const bf16 *bias = nullptr, *sample_bias = nullptr, *residual = nullptr;
  float2* partials = nullptr;  // (mean, sum of squared deviations), [batch, row, segment, K / span]
};
constexpr int kSegment = 16;  // columns in one partial; both tile widths are multiples of it

// One step of the reduction: its weights, where it starts in the patch, and whether it is the first
// or the last to read that patch. Stride 2 has four patches, one for each parity of (r, s).
struct Tap {
  int weight, row, column;
  bool opens, closes;
};
__host__ __device__ constexpr Tap tap_at(Kind kind, int i) {
  if (kind == Kind::upsample) return {i, i / 2, i % 2, i == 0, i == 3};
  if (kind != Kind::stride2) return {kind == Kind::plain ? i : 8 - i, i / 3, i % 3, i == 0, i == 8};
  const int weight = 0x453718620 >> 4 * i & 15;  // patch by patch: 0 2 6 8, 1 7, 3 5, 4
  const int r = weight / 3, s = weight % 3;
  return {weight, r / 2, s / 2, r < 2 && s<2, r> 0 && s > 0};
}

constexpr int kThreads = 320, kSharedLimit = 227 * 1024;
constexpr int kTurnBarrier = 1, kStoreBarrier = 3;  // named barriers, one of each a warpgroup

template <Config c>
struct Layout {
  static constexpr int taps = c.kind == Kind::upsample ? 4 : 9;
  static constexpr int stride = c.kind == Kind::stride2 ? 2 : 1;
  static constexpr int patches_per_chunk = stride * stride;
  static constexpr int halo = c.kind == Kind::upsample || c.kind == Kind::stride2 ? 1 : 2;
  static constexpr int row_bytes = 2 * c.chunk, weight_bytes = c.channels * row_bytes;
  static constexpr int group_bytes = (8 + halo) * row_bytes;
  static constexpr int patch_bytes =
      ceil_div((c.columns + halo) * c.images * group_bytes, 1024) * 1024;
  static constexpr int patch_stages = (halo == 1 ? 3 : 2) * 64 / c.chunk;
  static constexpr bool swapped = c.channels != 64;
  static constexpr int box_channels = swapped ? 32 : 64;  // of y and of the residual
  static constexpr int output_bytes = c.columns * c.images * 8 * c.channels * 2;
  // Offsets: the patches, two output tiles, weights in the space that is left, the barriers.
  static constexpr int outputs = patch_stages * patch_bytes;
  static constexpr int weights = outputs + 2 * output_bytes;
  static constexpr int weight_stages = (kSharedLimit - 512 - weights) / weight_bytes;
  static constexpr int weight_barriers = weights + weight_stages * weight_bytes;
  static constexpr int patch_barriers = weight_barriers + 16 * weight_stages;
  static constexpr int output_barriers = patch_barriers + 16 * patch_stages;
  static constexpr int bytes = output_barriers + 16;
  static_assert(!c.statistics || (c.kind != Kind::upsample && c.images == 1 && !swapped));
  static_assert(c.kind != Kind::data_gradient || (c.chunk == 64 && !swapped));
  static_assert(c.images == 1 || !swapped);
};

// Work items below `wide_items` are whole tiles. If the last wave would leave half of the blocks
// idle, its tiles are cut into two narrow items of half the columns.
struct Params {
  CUtensorMap w, x[2], y[2], residual[2];  // boxes for [wide, narrow] items
  Shape shape;
  Tensors tensors;
  int chunks, k_blocks, planes, tiles_across, tiles_down, wide_items, items;
};

// `plane` is the output frame, or for Kind::upsample the phase 2 * (row parity) + column parity.
struct Tile {
  int k, plane, column, row, image;
  bool narrow;
};

template <Config c>
DEVICE Tile tile_at(const Params& p, int item) {
  const int extra = max(item - p.wide_items, 0);
  uint32_t rest = item - extra + extra / 2;
  auto take = [&](uint32_t count) {
    const int digit = rest % count;
    rest /= count;
    return digit;
  };
  return {take(p.k_blocks) * c.channels,
          take(p.planes),
          take(p.tiles_across) * c.columns + extra % 2 * c.columns / 2,
          take(p.tiles_down) * 8,
          int(rest) * c.images,
          item >= p.wide_items};
}

template <Config c>
DEVICE void load_weights(const Params& p, uint32_t shared) {
  using L = Layout<c>;
  Ring<L::weight_stages> ring(shared + L::weight_barriers);
  for (int item = blockIdx.x; item < p.items; item += gridDim.x) {
    const Tile t = tile_at<c>(p, item);
    for (int channel = 0; channel < p.shape.in_channels; channel += c.chunk)
      for (int frame = 0; frame < p.shape.depth; ++frame)
#pragma unroll 1
        for (int i = 0; i < L::taps; ++i, ring.next()) {
          const int tap =
              (c.kind == Kind::upsample ? t.plane : frame) * L::taps + tap_at(c.kind, i).weight;
          const uint32_t stage = shared + L::weights + ring.stage * L::weight_bytes;
          ring.begin_fill(L::weight_bytes);
          if (c.kind == Kind::data_gradient)
            load_box(stage, p.w, ring.full(), t.k, channel, tap);
          else
            load_box(stage, p.w, ring.full(), channel, t.k, tap);
        }
  }
}

template <Config c>
DEVICE void load_patches(const Params& p, uint32_t shared) {
  using L = Layout<c>;
  Ring<L::patch_stages> ring(shared + L::patch_barriers);
  for (int item = blockIdx.x; item < p.items; item += gridDim.x) {
    const Tile t = tile_at<c>(p, item);
    const int phase = c.kind == Kind::upsample ? t.plane : 0;
    const int row = t.row * L::stride - p.shape.top + phase / 2;
    const int column = t.column * L::stride - p.shape.left + phase % 2;
    for (int channel = 0; channel < p.shape.in_channels; channel += c.chunk)
      for (int frame = 0; frame < p.shape.depth; ++frame)
        for (int parity = 0; parity < L::patches_per_chunk; ++parity, ring.next()) {
          ring.begin_fill(((c.columns >> t.narrow) + L::halo) * c.images * L::group_bytes);
          load_box(shared + ring.stage * L::patch_bytes, p.x[t.narrow], ring.full(), channel,
                   row + parity / 2, t.image, column + parity % 2,
                   t.plane - phase + frame - p.shape.front);
        }
  }
}

// The main loop of the block's item number `turn`. Calls `midway` once, after the first chunk.
template <Config c, int kBlocks, int kCount, class Midway>
DEVICE void multiply(const Params& p, uint32_t shared, int turn, float (&sum)[kBlocks][kCount],
                     Midway midway) {
  using L = Layout<c>;
  constexpr bool kTransposed = c.kind == Kind::data_gradient;
  const bool first_lane = threadIdx.x % 32 == 0;
  Ring<L::weight_stages> weights(shared + L::weight_barriers, turn * p.chunks * L::taps);
  Ring<L::patch_stages> patches(shared + L::patch_barriers, turn * p.chunks * L::patches_per_chunk);
  uint32_t used_weights = 0, used_patch = 0;  // `empty` barriers of the step still in flight

  for (auto& block : sum) pin(block);
  // Also needed for correctness: a parity wait cannot tell this lap of a ring from a later one.
  if (turn > 0) named_sync(kTurnBarrier + turn % 2, 256);
#pragma unroll 1
  for (int chunk = 0; chunk < p.chunks; ++chunk) {
#pragma unroll
    for (int i = 0; i < L::taps; ++i) {
      const Tap tap = tap_at(c.kind, i);
      const uint64_t w = descriptor<L::row_bytes>(
          shared + L::weights + weights.stage * L::weight_bytes, 8 * L::row_bytes);
      const uint64_t x =
          advance(descriptor<L::row_bytes>(shared + patches.stage * L::patch_bytes, L::group_bytes),
                  tap.column * c.images * L::group_bytes + tap.row * L::row_bytes);
      if (tap.opens) patches.wait_full();
      weights.wait_full();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < c.chunk / 16; ++k)
#pragma unroll
        for (int m = 0; m < kBlocks; ++m) {
          const uint64_t w_slice = advance(w, k * (kTransposed ? 2048 : 32));
          const uint64_t x_slice = advance(x, k * 32 + m * 8 * L::group_bytes);
          if constexpr (L::swapped)
            wgmma<false, false>(sum[m], x_slice, w_slice);
          else
            wgmma<kTransposed, false>(sum[m], w_slice, x_slice);
        }
      wgmma_commit();
      wgmma_wait<1>();
      if (first_lane && (i > 0 || chunk > 0)) {
        barrier_arrive(used_weights);
        if (tap.opens) barrier_arrive(used_patch);
      }
      used_weights = weights.empty(), weights.next();
      if (tap.closes) used_patch = patches.empty(), patches.next();
    }
    if (chunk == 0) midway();
  }
  if (blockIdx.x + (turn + 1) * gridDim.x < p.items) named_arrive(kTurnBarrier + 1 - turn % 2, 256);
  wgmma_wait<0>();
  for (auto& block : sum) pin(block);
  if (first_lane) barrier_arrive(used_weights), barrier_arrive(used_patch);
}

// Lanes `distance` apart each hold two moments of `count` values. The lower lane gets the merge of
// both lanes' `a`, the upper lane of both lanes' `b`. Symmetric, so all rows are rounded alike.
DEVICE float2 merge_lanes(float2 a, float2 b, int distance, float count) {
  const float2 kept = threadIdx.x & distance ? b : a, sent = threadIdx.x & distance ? a : b;
  const float mean = __shfl_xor_sync(~0u, sent.x, distance), gap = mean - kept.x;
  return {__fmul_rn(0.5f, mean + kept.x),
          fmaf(gap * gap, 0.5f * count, kept.y + __shfl_xor_sync(~0u, sent.y, distance))};
}

// A thread holds whole rows of the tile, so a row's moments need no shuffle until channels merge.
// `y` is in accumulator order; deviations from a segment's first value keep the variance accurate.
template <Config c, int kCount>
DEVICE void write_partials(const Params& p, const Tile& t, int k, const float (&y)[kCount]) {
  const int height = p.shape.out_height(c.kind), width = p.shape.out_width(c.kind);
  const int lane = threadIdx.x % 32, channel = k + (lane & 4) * 2;
#pragma unroll
  for (int first = 0; first < kCount / 4; first += kSegment) {
    const int count = min(kSegment, width - t.column - first);
    if (count <= 0) return;
    float2 moments[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float total = 0, squares = 0;
#pragma unroll
      for (int j = 1; j < kSegment; ++j) {
        const float deviation = y[4 * (first + j) + i] - y[4 * first + i];
        if (j < count) total += deviation, squares = fmaf(deviation, deviation, squares);
      }
      const float shift = __fdividef(total, count);
      moments[i] = {__fadd_rn(y[4 * first + i], shift), fmaf(-total, shift, squares)};
    }
    auto store = [&](int odd, float2 partial) {
      const int row = t.row + lane % 4 * 2 + odd;
      const int64_t line = (int64_t(t.image) * p.planes + t.plane) * height + row;
      const int64_t segment = line * ceil_div(width, kSegment) + (t.column + first) / kSegment;
      const int64_t index =
          segment * (p.shape.out_channels / c.statistics) + channel / c.statistics;
      if (row < height && channel < p.shape.out_channels) p.tensors.partials[index] = partial;
    };
    const float2 even_row = merge_lanes(moments[0], moments[2], 4, count);
    const float2 odd_row = merge_lanes(moments[1], moments[3], 4, count);
    if (c.statistics == 2)
      store(0, even_row), store(1, odd_row);
    else
      store(lane / 8 % 2, merge_lanes(even_row, odd_row, 8, 2 * count));
  }
}

// An element of bias and one of sample_bias. Loaded before the main loop and added only after it,
// so that the loop does not wait for them.
struct Bias {
  bf16 of_channel = {}, of_sample = {};

  DEVICE void load(const Params& p, int64_t image, int k) {
    if (image >= p.shape.batch || k >= p.shape.out_channels) return;
    if (p.tensors.bias) of_channel = p.tensors.bias[k];
    if (p.tensors.sample_bias) of_sample = p.tensors.sample_bias[image * p.shape.out_channels + k];
  }
  DEVICE float value() const { return float(of_channel) + float(of_sample); }
};

// Adds bias and residual to the sums, in place in the output buffer, and leaves in `sum` the
// rounded values. Each 8x8 matrix is 8 channels by the 8 rows of one column.
template <int kImages, int kCount>
DEVICE void finish(const Params& p, uint32_t output, int warp, const Bias (&bias)[kImages][2],
                   float (&sum)[kCount]) {
  const int lane = threadIdx.x % 32;
  const uint32_t pixel =
      output + lane / 16 * 1024 + lane % 8 * 128 + ((2 * warp + lane / 8 % 2) ^ (lane % 8)) * 16;
#pragma unroll
  for (int group = 0; group < kCount / 4; group += 2) {
    uint32_t pairs[4] = {};
    if (p.tensors.residual) load_matrices_transposed(pairs, pixel + group * 1024);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* y = sum + 4 * group + 2 * i;
      const float b = bias[(group + i / 2) % kImages][i % 2].value();
      const float2 residual = unpack_bf16(pairs[i]);
      pairs[i] = pack_bf16(y[0] + b + residual.x, y[1] + b + residual.y);
      y[0] = unpack_bf16(pairs[i]).x, y[1] = unpack_bf16(pairs[i]).y;
    }
    store_matrices_transposed(pixel + group * 1024, pairs);
  }
}

// The same for swapped operands. The buffer holds boxes of 32 channels, in the 64-byte swizzle.
template <int kBlocks, int kCount>
DEVICE void finish_swapped(const Params& p, uint32_t output, int warp, const Tile& t,
                           const float (&sum)[kBlocks][kCount]) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < kCount / 4; j += 2) {
    Bias bias[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      bias[i / 2][i % 2].load(p, t.image, t.k + 8 * (j + i / 2) + lane % 4 * 2 + i % 2);
#pragma unroll
    for (int m = 0; m < kBlocks; ++m) {
      const uint32_t pixel = output + ((j / 4 * kBlocks + m) * 64 + 16 * warp + lane % 16) * 64 +
                             ((j % 4 + lane / 16) ^ (lane / 2 % 4)) * 16;
      uint32_t pairs[4] = {};
      if (p.tensors.residual) load_matrices(pairs, pixel);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* y = sum[m] + 4 * j + 2 * i;
        const float2 residual = unpack_bf16(pairs[i]);
        pairs[i] = pack_bf16(y[0] + bias[i / 2][0].value() + residual.x,
                             y[1] + bias[i / 2][1].value() + residual.y);
      }
      store_matrices(pixel, pairs);
    }
  }
}

template <Config c, bool kNarrow>
DEVICE void compute_tile(const Params& p, uint32_t shared, const Tile& t, int turn, int warp) {
  using L = Layout<c>;
  constexpr int kPixels = 8 * (c.columns >> kNarrow) * c.images;
  const int k = t.k + 16 * warp + threadIdx.x % 32 / 4;
  const uint32_t output = shared + L::outputs + turn % 2 * L::output_bytes;
  const uint32_t output_ready = shared + L::output_barriers + turn % 2 * 8;
  const int plane =
      c.kind == Kind::upsample ? t.plane / 2 * 2 * p.shape.width + t.plane % 2 : t.plane;

  Bias bias[c.images][2];
#pragma unroll
  for (int i = 0; i < 2 * c.images; ++i) bias[i / 2][i % 2].load(p, t.image + i / 2, k + i % 2 * 8);

  // Starting from the bias instead of zero makes ptxas serialize every wgmma (warning C7515).
  float sum[L::swapped ? kPixels / 64 : 1][(L::swapped ? c.channels : kPixels) / 2] = {};
  multiply<c>(p, shared, turn, sum, [&] {
    if (warp != 0 || !elect_one()) return;
    wait_stores_read();  // of this warpgroup's previous tile
    barrier_arrive_expecting(output_ready, p.tensors.residual ? 2 * kPixels * c.channels : 0);
    for (int i = 0; p.tensors.residual && i < c.channels; i += L::box_channels)
      load_box(output + 2 * kPixels * i, p.residual[kNarrow], output_ready, t.k + i, t.row, t.image,
               t.column, plane);
  });

  barrier_wait(output_ready, turn / 2 % 2);
  if constexpr (L::swapped)
    finish_swapped(p, output, warp, t, sum);
  else
    finish(p, output, warp, bias, sum[0]);
  fence_async_proxy();
  named_sync(kStoreBarrier + turn % 2, 128);
  if (warp == 0 && elect_one())
    for (int i = 0; i < c.channels; i += L::box_channels)
      store_box(p.y[kNarrow], output + 2 * kPixels * i, t.k + i, t.row, t.image, t.column, plane);
  if constexpr (c.statistics) write_partials<c>(p, t, k, sum[0]);
}

template <Config c>
__global__ __launch_bounds__(kThreads, 1) void convolve(const __grid_constant__ Params p) {
  using L = Layout<c>;
  extern __shared__ __align__(1024) uint8_t memory[];
  const uint32_t shared = shared_address(memory);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    Ring<L::weight_stages>(shared + L::weight_barriers).init(4);
    Ring<L::patch_stages>(shared + L::patch_barriers).init(4);
    for (int i = 0; i < 2; ++i) barrier_init(shared + L::output_barriers + 8 * i, 1);
    fence_async_proxy();
  }
  __syncthreads();
  if (warp == 8) {
    if (elect_one()) load_weights<c>(p, shared);
  } else if (warp == 9) {
    if (elect_one()) load_patches<c>(p, shared);
  } else {
    for (int turn = warp / 4; blockIdx.x + turn * gridDim.x < p.items; turn += 2) {
      const Tile t = tile_at<c>(p, blockIdx.x + turn * gridDim.x);
      if (t.narrow)
        compute_tile<c, true>(p, shared, t, turn, warp % 4);
      else
        compute_tile<c, false>(p, shared, t, turn, warp % 4);
    }
    if (warp % 4 == 0 && elect_one()) wait_stores_read();
  }
}

// Everything in Params but the tensor maps.
inline Params plan(Config c, const Shape& s, const Tensors& tensors) {
  const int scale = c.kind == Kind::upsample ? 2 : 1, blocks = multiprocessors();
  Params p{.shape = s, .tensors = tensors};
  p.chunks = ceil_div(s.in_channels, c.chunk) * s.depth;
  p.k_blocks = ceil_div(s.out_channels, c.channels);
  p.planes = s.out_frames() * scale * scale;
  p.tiles_across = ceil_div(s.out_width(c.kind) / scale, c.columns);
  p.tiles_down = ceil_div(s.out_height(c.kind) / scale, 8);
  const int tiles =
      p.k_blocks * p.planes * p.tiles_across * p.tiles_down * ceil_div(s.batch, c.images);
  const int halved = 2 * (tiles % blocks) <= blocks ? tiles % blocks : 0;
  p.wide_items = tiles - halved;
  p.items = tiles + halved;
  return p;
}

template <Config c>
void launch(const Shape& s, const Tensors& tensors, cudaStream_t stream) {
  using L = Layout<c>;
  Params p = plan(c, s, tensors);
  const int64_t in = s.in_channels, out = s.out_channels;
  const int64_t taps = c.kind == Kind::upsample ? 16 : 9 * s.depth;
  p.w =
      c.kind == Kind::data_gradient
          ? tensor_map(tensors.w, {{out, 1, 64}, {in, taps * out, 64}, {taps, out, 1}})
          : tensor_map(tensors.w, {{in, 1, c.chunk}, {out, taps * in, c.channels}, {taps, in, 1}});
  for (int narrow = 0; narrow < 2; ++narrow) {
    const int columns = c.columns >> narrow;
    const int64_t frame = in * s.width * s.height;
    p.x[narrow] =
        tensor_map(tensors.x, {{in, 1, c.chunk},
                               {s.height, in * s.width, (8 + L::halo) * L::stride, L::stride},
                               {s.batch, frame * s.frames, c.images},
                               {s.width, in, (columns + L::halo) * L::stride, L::stride},
                               {s.frames, frame, 1}});
    // A phase of the upsampled image is every second row and column, from a pixel offset that the
    // last coordinate gives.
    auto output_map = [&](const bf16* base) {
      const int64_t height = s.out_height(c.kind), width = s.out_width(c.kind);
      const int64_t size = out * width * height;
      const int scale = c.kind == Kind::upsample ? 2 : 1;
      return tensor_map(base,
                        {{out, 1, L::box_channels},
                         {height / scale, out * width * scale, 8},
                         {s.batch, size * s.out_frames(), c.images},
                         {width / scale, out * scale, columns},
                         {scale == 2 ? width + 2 : s.out_frames(), scale == 2 ? out : size, 1}});
    };
    p.y[narrow] = output_map(tensors.y);
    if (tensors.residual) p.residual[narrow] = output_map(tensors.residual);
  }
  CHECK(cudaFuncSetAttribute(convolve<c>, cudaFuncAttributeMaxDynamicSharedMemorySize, L::bytes));
  convolve<c><<<std::min(multiprocessors(), p.items), kThreads, L::bytes, stream>>>(p);
  CHECK(cudaGetLastError());
}

// The busiest block's work, in columns. A narrow item costs 0.55 of a whole tile.
inline double cost(Config c, const Shape& s) {
  const Params p = plan(c, s, {});
  return c.columns * c.images *
         (ceil_div(p.wide_items, multiprocessors()) + 0.55 * (p.items > p.wide_items));
}

// Picks the tile. All three give the same bits, so the choice may depend on the batch and the band.
template <Kind kind>
void launch_best(const Shape& s, const Tensors& tensors, cudaStream_t stream) {
  constexpr Config wide{kind, 32, 1}, medium{kind, 16, 2}, small{kind, 8, 3};
  if (cost(small, s) < 0.9 * std::min(cost(wide, s), cost(medium, s)))
    launch<small>(s, tensors, stream);
  else if (cost(medium, s) < 0.9 * cost(wide, s))
    launch<medium>(s, tensors, stream);
  else
    launch<wide>(s, tensors, stream);
}

// The shape to give Kind::data_gradient, with dy as x and dx as y, for this 2D forward shape.
inline Shape gradient_shape(const Shape& s) {
  Shape g{s.batch, s.out_height(Kind::plain), s.out_width(Kind::plain), s.out_channels,
          s.in_channels};
  g.top = 2 - s.top, g.bottom = 2 - s.bottom, g.left = 2 - s.left, g.right = 2 - s.right;
  return g;
}

// Turns [K, 3, 3, C] into [K, phase, 2, 2, C] by adding the taps that read the same input pixel.
inline void fold_weights(const Shape& s, const bf16* w, bf16* folded, cudaStream_t stream) {
  const int channels = s.in_channels;
  for_each(
      16ll * s.out_channels * channels,
      [=] __device__(int i) {
        const int k = i / channels / 16, phase = i / channels / 4 % 4, tap = i / channels % 4;
        float sum = 0;
        for (int j = 0; j < 9; ++j)
          if ((j / 3 + 1 - phase / 2) / 2 == tap / 2 && (j % 3 + 1 - phase % 2) / 2 == tap % 2)
            sum += float(w[(k * 9 + j) * channels + i % channels]);
        folded[i] = sum;
      },
      stream);
}

// Merges the partials of each row and group, left to right, into (mean, variance).
inline void merge_partials(const float2* partials, float2* moments, int64_t rows, int width,
                           int channels, int groups, int span, cudaStream_t stream) {
  const int segments = ceil_div(width, kSegment), per_group = channels / groups / span;
  for_each(
      rows * groups,
      [=] __device__(int64_t i) {
        const float2* first = partials + (i / groups * segments * groups + i % groups) * per_group;
        float total = 0, squares = 0;
#pragma unroll 16
        for (int j = 0; j < segments * per_group; ++j) {
          const int segment = j / per_group;
          const float2 part = first[segment * groups * per_group + j % per_group];
          const float count = span * min(kSegment, width - segment * kSegment);
          const float gap = part.x - first->x;
          total += count * gap, squares += part.y + count * gap * gap;
        }
        const float values = width * per_group * span, shift = total / values;
        moments[i] = {first->x + shift, squares / values - shift * shift};
      },
      stream);
}

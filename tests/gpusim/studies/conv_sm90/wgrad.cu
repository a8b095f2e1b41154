// Weight gradient of a 3x3 stride-1 convolution, bf16, sm_90a.
//
// Maths    dw[k, r, s, c] = sum over (n, p, q) of
//          dy[n, p, q, k] * x[n, p + r - top, q + s - left, c], in fp32, rounded once.
// Tile     64 k by 64 c by all nine taps per block. A step takes 8x8 pixels of dy and their 10x10
//          patch of x. Warpgroup r runs m64n192k16: its three taps are three 64-wide blocks of one
//          operand, one pixel (128 B) apart. Both operands are read transposed.
// Layout   Shared: 7 stages of dy (8,192 B) and patch (12,800 B), and 24,576 B of output for each
//          warpgroup, in the 128-byte swizzle.
// Order    Tiles that do not fill a wave are split over pixels at points that depend only on the
//          shape and the multiprocessor count; a second kernel adds the parts in order. No atomics.
// Assumes  C % 8 == 0, K % 8 == 0, 16-byte-aligned tensors.
#include "harness.cuh"
#include "ptx.cuh"

namespace wgrad {
using namespace ptx;

constexpr int kRows = 8, kColumns = 8, kStages = 7;
constexpr int kConsumers = 384, kThreads = kConsumers + 32;
constexpr int kPitch = (kColumns + 2) * 128;  // bytes between rows of the patch
constexpr int kDyBytes = kRows * kColumns * 128, kPatchBytes = (kRows + 2) * kPitch;
constexpr int kStageBytes = ceil_div(kDyBytes + kPatchBytes, 1024) * 1024;
constexpr int kOutput = kStages * kStageBytes, kOutputBytes = 3 * 64 * 128;
constexpr int kBarriers = kOutput + 3 * kOutputBytes, kSharedBytes = kBarriers + 16 * kStages;
constexpr int kPartSize = 24 * kConsumers;  // float4s in one tile's partial sums

struct Shape {
  int batch, height, width, in_channels, out_channels;
  int top = 1, bottom = 1, left = 1, right = 1;

  __host__ __device__ int out_height() const { return height + top + bottom - 2; }
  __host__ __device__ int out_width() const { return width + left + right - 2; }
};

// The first `whole` tiles are summed by one block each. Each of the other `split` tiles is cut into
// `parts` runs of `run` steps, one block a run. Runs start at the same pixels in every tile, so
// concurrent blocks share x and dy in L2.
struct Schedule {
  int blocks, steps, whole, split, parts, run;

  int64_t workspace_size() const { return int64_t(split) * parts * kPartSize; }

  // Calls visit(tile, first step, end step, workspace slot or -1) for this block's work.
  template <class Visit>
  DEVICE void walk(Visit visit) const {
    for (int item = blockIdx.x; item < whole + split * parts; item += blocks) {
      const int slot = max(item - whole, -1), first = slot < 0 ? 0 : slot / split * run;
      visit(slot < 0 ? item : whole + slot % split, first,
            slot < 0 ? steps : min(steps, first + run), slot);
    }
  }
};

Schedule schedule(const Shape& s) {
  constexpr int kShortestRun = 4;
  const int tiles = ceil_div(s.in_channels, 64) * ceil_div(s.out_channels, 64);
  const int steps = s.batch * ceil_div(s.out_height(), kRows) * ceil_div(s.out_width(), kColumns);
  const int blocks = multiprocessors(), split = tiles % blocks;
  const int run = split ? std::max(kShortestRun, ceil_div(steps, blocks / split)) : steps;
  if (run >= steps) return {blocks, steps, tiles, 0, 0, 0};
  return {blocks, steps, tiles - split, split, ceil_div(steps, run), run};
}

struct Params {
  CUtensorMap x, dy, dw;
  Shape shape;
  Schedule schedule;
  int c_blocks, steps_across, steps_down;
  float4* workspace;
};

DEVICE void produce(const Params& p, uint32_t shared) {
  Ring<kStages> ring(shared + kBarriers);
  p.schedule.walk([&](int tile, int first, int end, int) {
    const int k = tile / p.c_blocks * 64, c = tile % p.c_blocks * 64;
    int across = first % p.steps_across, down = first / p.steps_across % p.steps_down;
    int n = first / p.steps_across / p.steps_down;
    for (int step = first; step < end; ++step, ring.next()) {
      const uint32_t stage = shared + ring.stage * kStageBytes;
      const int w = across * kColumns, h = down * kRows;
      ring.begin_fill(kDyBytes + kPatchBytes);
      load_box(stage, p.dy, ring.full(), k, w, h, n);
      load_box(stage + kDyBytes, p.x, ring.full(), c, w - p.shape.left, h - p.shape.top, n);
      if (++across == p.steps_across) across = 0, ++down;
      if (down == p.steps_down) down = 0, ++n;
    }
  });
}

DEVICE void store_tile(const Params& p, const float (&sum)[96], uint32_t output, int tile,
                       int warp) {
  const int r = warp / 4, lane = threadIdx.x % 32;
  if (warp % 4 == 0 && elect_one()) wait_stores_read();
  named_sync(1 + r, 128);
  const uint32_t row = output + (warp % 4 * 16 + lane % 16) * 128;
#pragma unroll
  for (int j = 0; j < 24; j += 2) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = pack_bf16(sum[4 * j + 2 * i], sum[4 * j + 2 * i + 1]);
    store_matrices(row + j / 8 * 8192 + ((j % 8 + lane / 16) ^ (lane % 8)) * 16, pairs);
  }
  fence_async_proxy();
  named_sync(1 + r, 128);
  if (warp % 4 == 0 && elect_one())
    store_box(p.dw, output, tile % p.c_blocks * 64, tile / p.c_blocks * 64, 3 * r);
}

DEVICE void consume(const Params& p, uint32_t shared, int warp) {
  const int r = warp / 4;
  const bool first_lane = threadIdx.x % 32 == 0;
  Ring<kStages> ring(shared + kBarriers);
  p.schedule.walk([&](int tile, int first, int end, int slot) {
    float sum[96] = {};
    pin(sum);
    uint32_t previous = 0;
#pragma unroll 1
    for (int step = first; step < end; ++step, ring.next()) {
      const uint32_t stage = shared + ring.stage * kStageBytes;
      const uint64_t dy = descriptor(stage, 1024);
      const uint64_t x = descriptor(stage + kDyBytes + r * kPitch, kPitch, 128);
      ring.wait_full();
      wgmma_fence();
#pragma unroll
      for (int row = 0; row < kRows; row += 2)
        wgmma<true, true>(sum, advance(dy, row * 1024), advance(x, row * kPitch));
      wgmma_commit();
      wgmma_wait<1>();
      if (step > first && first_lane) barrier_arrive(previous);
      previous = ring.empty();
    }
    wgmma_wait<0>();
    pin(sum);
    if (first_lane) barrier_arrive(previous);
    if (slot < 0) return store_tile(p, sum, shared + kOutput + r * kOutputBytes, tile, warp);
    float4* part = p.workspace + int64_t(slot) * kPartSize + threadIdx.x;
#pragma unroll
    for (int j = 0; j < 24; ++j)
      part[j * kConsumers] = {sum[4 * j], sum[4 * j + 1], sum[4 * j + 2], sum[4 * j + 3]};
  });
  if (warp % 4 == 0 && elect_one()) wait_stores_read();
}

__global__ __launch_bounds__(kThreads, 1) void sum_tiles(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  const uint32_t shared = shared_address(memory);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    Ring<kStages>(shared + kBarriers).init(kConsumers / 32);
    fence_async_proxy();
  }
  __syncthreads();
  if (warp < kConsumers / 32)
    consume(p, shared, warp);
  else if (elect_one())
    produce(p, shared);
}

// Block (j, i) adds float4 j of each consumer thread over the parts of split tile i.
__global__ __launch_bounds__(kConsumers) void add_parts(const __grid_constant__ Params p,
                                                        bf16* dw) {
  const int j = blockIdx.x, tile = p.schedule.whole + blockIdx.y, t = threadIdx.x;
  const float4* part = p.workspace + int64_t(blockIdx.y) * kPartSize + j * kConsumers + t;
  float4 sum = {};
#pragma unroll 8
  for (int i = 0; i < p.schedule.parts; ++i) {
    const float4 v = part[int64_t(i) * p.schedule.split * kPartSize];
    sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w};
  }
  const int k = tile / p.c_blocks * 64 + t / 32 % 4 * 16 + t % 32 / 4, tap = t / 128 * 3 + j / 8;
  const int c = tile % p.c_blocks * 64 + j % 8 * 8 + t % 4 * 2;
  auto store = [&](int64_t row, float low, float high) {
    if (row < p.shape.out_channels && c < p.shape.in_channels)
      *reinterpret_cast<uint32_t*>(dw + (row * 9 + tap) * p.shape.in_channels + c) =
          pack_bf16(low, high);
  };
  store(k, sum.x, sum.y);
  store(k + 8, sum.z, sum.w);
}

// `workspace` holds schedule(s).workspace_size() elements.
void launch(const Shape& s, const bf16* x, const bf16* dy, bf16* dw, float4* workspace,
            cudaStream_t stream) {
  auto image = [&](const bf16* base, int64_t h, int64_t w, int64_t c, int halo) {
    return tensor_map(
        base,
        {{c, 1, 64}, {w, c, kColumns + halo}, {h, w * c, kRows + halo}, {s.batch, h * w * c, 1}});
  };
  const int c = s.in_channels, k = s.out_channels;
  const Params p{image(x, s.height, s.width, c, 2),
                 image(dy, s.out_height(), s.out_width(), k, 0),
                 tensor_map(dw, {{c, 1, 64}, {k, 9 * c, 64}, {9, c, 3}}),
                 s,
                 schedule(s),
                 ceil_div(c, 64),
                 ceil_div(s.out_width(), kColumns),
                 ceil_div(s.out_height(), kRows),
                 workspace};
  CHECK(cudaFuncSetAttribute(sum_tiles, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  sum_tiles<<<p.schedule.blocks, kThreads, kSharedBytes, stream>>>(p);
  if (p.schedule.split) add_parts<<<dim3(24, p.schedule.split), kConsumers, 0, stream>>>(p, dw);
  CHECK(cudaGetLastError());
}

// ---- Check ----

struct Problem {
  Shape s;
  Buffer<bf16> x, dy, dw;

  Problem(Shape shape, int seed)
      : s(shape),
        x(int64_t(s.batch) * s.height * s.width * s.in_channels),
        dy(int64_t(s.batch) * s.out_height() * s.out_width() * s.out_channels),
        dw(9ll * s.in_channels * s.out_channels) {
    x.randomize(2 * seed), dy.randomize(2 * seed + 1);
  }
};

// Prints the error against fp64 and whether a second run gives the same bits.
bool check(const Problem& problem, int samples) {
  const Shape s = problem.s;
  const bf16 *x = problem.x.data, *dy = problem.dy.data;
  Buffer<float4> workspace(schedule(s).workspace_size());
  Buffer<bf16> again(problem.dw.size);
  launch(s, x, dy, problem.dw.data, workspace.data, nullptr);
  launch(s, x, dy, again.data, workspace.data, nullptr);
  const bool repeats = same_bits(problem.dw.data, again.data, again.size);
  const double error = relative_error(
      problem.dw, samples, problem.dy.size / s.out_channels, [=] __device__(int i, int pixel) {
        const int c = i % s.in_channels, tap = i / s.in_channels % 9, k = i / s.in_channels / 9;
        const int row = pixel / s.out_width(), n = row / s.out_height();
        const int h = row % s.out_height() + tap / 3 - s.top,
                  w = pixel % s.out_width() + tap % 3 - s.left;
        if (h < 0 || h >= s.height || w < 0 || w >= s.width) return 0.0;
        return double(float(dy[int64_t(pixel) * s.out_channels + k])) *
               float(x[((int64_t(n) * s.height + h) * s.width + w) * s.in_channels + c]);
      });
  std::printf("wgrad %2dx%4dx%4d %4d->%4d  error %.2e  %s\n", s.batch, s.height, s.width,
              s.in_channels, s.out_channels, error, repeats ? "repeats" : "DOES NOT REPEAT");
  return repeats && error < 2.5e-3;
}

}  // namespace wgrad

int main(int argc, char** argv) {
  Cases cases(argc, argv);
  using wgrad::Shape;
  for (Shape s : {Shape{1, 1, 1, 8, 8}, Shape{2, 19, 45, 8, 56, 1, 0, 0, 1},
                  Shape{1, 21, 30, 136, 136, 0, 1, 1, 0}})
    cases.add([&] { return wgrad::check(wgrad::Problem(s, 1), 256); });
  return cases.exit_status();
}

// The weight gradient on Hopper.
//
// Maths    dw[k, r, s, c] = sum over pixels of dy[pixel, k] * x[pixel + (r, s), c], in fp32. With a
//          stride of 2, the taps of each parity are such a sum over every other row and column of
//          x.
// Tile     64 filters by 64 channels by all taps. A step takes 8x8 pixels of dy, and their patch of
//          x. Warpgroup r takes a row of taps, which are panels of one operand, a pixel apart.
// Layout   Shared: 7 stages of dy and a patch. Both operands are summed over their rows.
// Order    Tiles that do not fill a wave are split over pixels, at points that depend only on the
//          shape and the multiprocessor count, and a second kernel adds the parts in order. Tensor
//          cores truncate their sums, so every kRunSteps a block parks them and starts again.
#include "kernels/conv/conv_sm90.hpp"
#include "kernels/cuda/access.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace ht::cuda::sm90 {
namespace {

constexpr int kSide = 8, kWidth = 64, kStages = 7, kRunSteps = 256, kMostRows = 3;
constexpr int kDyBytes = kSide * kSide * kRowBytes;
constexpr int kStageBytes = round_up(kDyBytes + (kSide + 2) * (kSide + 2) * kRowBytes, 1024);
constexpr int kBarriersAt = kStages * kStageBytes;
constexpr int kSharedBytes = kBarriersAt + Ring<kStages>::kBarrierBytes + Watchdog::kBytes;

// The first `whole` tiles are summed by one block each. Each of the other `split` is cut into
// `parts` of `part_steps`, a block each. Parts start at the same pixels in every tile, so that
// blocks which run together share x and dy in L2.
struct Schedule {
  int steps, whole, split, parts, part_steps;

  Schedule(int tiles, int steps, int blocks) : steps(steps), split(tiles % blocks) {
    constexpr int kShortestPart = 4;
    part_steps = split > 0 ? std::max(kShortestPart, ceil_div(steps, blocks / split)) : steps;
    if (part_steps >= steps) split = 0;
    whole = tiles - split;
    parts = ceil_div(steps, part_steps);
  }

  HT_BOTH int items() const { return whole + split * parts; }

  // Calls visit(tile, first step, end step, whether it is a part) for this block's work. A block's
  // part, if it has one, comes last.
  template <class Visit>
  HT_DEVICE void walk(const Visit& visit) const {
    for (int item = blockIdx.x; item < items(); item += gridDim.x) {
      const bool is_part = item >= whole;
      const int first = is_part ? (item - whole) / split * part_steps : 0;
      visit(is_part ? whole + (item - whole) % split : item, first,
            is_part ? min(steps, first + part_steps) : steps, is_part);
    }
  }
};

struct Args {
  TensorMap x, dy;
  Strided<3> dw;   // by filter and tap
  float4* parked;  // a tile for each block
  Schedule schedule;
  int rows, columns;  // of taps
  int pad_top, pad_left, steps_across, steps_down;
  int filters, channels, channel_tiles;

  HT_BOTH int computing() const { return rows * kGroupThreads; }
};

// Elements 4 * quad to 4 * quad + 3 of this thread's accumulator.
HT_DEVICE void store_quad(const Args& a, int tile, int quad, float4 sums) {
  const int warp = threadIdx.x / 32, s = quad / 8;
  const int filter = tile / a.channel_tiles * kWidth + warp % 4 * 16 + lane_id() / 4;
  const int channel = tile % a.channel_tiles * kWidth + quad % 8 * 8 + lane_id() % 4 * 2;
  const auto store = [&](int k, float low, float high) {
    if (k >= a.filters || channel >= a.channels || s >= a.columns) return;
    std::byte* row = a.dw.at(k, warp / 4, s);
    if (a.dw.dtype == DType::f32)
      *reinterpret_cast<float2*>(row + 4 * channel) = {low, high};
    else
      *reinterpret_cast<uint32_t*>(row + 2 * channel) =
          a.dw.dtype == DType::bf16 ? round_pair<Bf16>(low, high) : round_pair<Fp16>(low, high);
  };
  store(filter, sums.x, sums.y);
  store(filter + 8, sums.z, sums.w);
}

template <class T, int kColumns>
struct Block {
  static constexpr int kPitch = (kSide + kColumns - 1) * kRowBytes;  // between rows of the patch
  static constexpr int kCount = kColumns * kWidth / 2;

  const Args& a;
  const uint32_t base = tile_base();
  Ring<kStages> ring{base + kBarriersAt};
  const Watchdog watchdog{ring.end()};

  HT_DEVICE void load() {
    a.schedule.walk([&](int tile, int first, int end, bool) {
      const int filter = tile / a.channel_tiles * kWidth, channel = tile % a.channel_tiles * kWidth;
      uint32_t image = first;
      int across = take_digit(image, a.steps_across), down = take_digit(image, a.steps_down);
#pragma unroll 1
      for (int step = first; step < end; ++step) {
        const auto at = ring.next_to_fill(kDyBytes + (kSide + a.rows - 1) * kPitch);
        const uint32_t stage = base + at.slot * kStageBytes;
        load_box(stage, a.dy, at.full(), filter, across * kSide, down * kSide, image);
        load_box(stage + kDyBytes, a.x, at.full(), channel, across * kSide - a.pad_left,
                 down * kSide - a.pad_top, image);
        if (++across == a.steps_across) across = 0, ++down;
        if (down == a.steps_down) down = 0, ++image;
      }
    });
    watchdog.outlive();
  }

  HT_DEVICE void compute(int row) {
    const auto dy = summing_rows<0>(base);
    const Operand<Sum::over_rows> x(base + kDyBytes + row * kPitch, kRowBytes, kPitch);
    float4* parked = a.parked + int64_t{blockIdx.x} * a.computing() * (kCount / 4) + threadIdx.x;
    a.schedule.walk([&](int tile, int first, int end, bool is_part) {
#pragma unroll 1
      for (int run = first; run < end; run += kRunSteps) {
        float sums[kCount] = {};
        multiply_steps(ring, min(end - run, kRunSteps), sums, [&](uint32_t slot) {
          multiply<T, 2 * kCount, kSide * kSide>(sums, dy.in_slot(slot, kStageBytes),
                                                 x.in_slot(slot, kStageBytes));
        });
        if (run > first) add_parked_sums(parked, a.computing(), sums);
        if (is_part || run + kRunSteps < end) {
          park_sums(parked, a.computing(), sums);
          continue;
        }
        uint32_t opaque = tile;
        asm volatile("" : "+r"(opaque));  // or every address is worked out before the loop
#pragma unroll
        for (int i = 0; i < kCount; i += 4)
          store_quad(a, opaque, i / 4, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
      }
    });
    watchdog.leave();
  }
};

template <class T, int kColumns>
__global__ void __launch_bounds__(kMostRows* kGroupThreads + 32, 1)
    conv_weight_gradient_sm90(const __grid_constant__ Args a) {
  Block<T, kColumns> block{a};
  init_barriers([&] { block.ring.init(1, 4 * a.rows), block.watchdog.init(4 * a.rows); });
  const int row = warp_id() / 4;
  if (row < a.rows)
    block.compute(row);
  else if (elect_one())
    block.load();
}

// A block adds one quad of each thread, over the parts of one tile.
__global__ void __launch_bounds__(kMostRows* kGroupThreads)
    conv_add_parts_sm90(const __grid_constant__ Args a) {
  const int quads = max(a.columns, 2) * kWidth / 8;
  uint32_t tile = blockIdx.x;
  const int quad = take_digit(tile, quads);
  float sums[4] = {};
#pragma unroll 8
  for (int part = 0; part < a.schedule.parts; ++part) {
    const int64_t owner = part * a.schedule.split + tile;
    add_parked_sums(a.parked + (owner * quads + quad) * a.computing() + threadIdx.x, 0, sums);
  }
  store_quad(a, a.schedule.whole + tile, quad, {sums[0], sums[1], sums[2], sums[3]});
}

// Of stride 1, with staged tensors.
void launch(Launcher& on, const Correlation& op, float4* parked) {
  const int rows = op.taps_h(), columns = op.taps_w(), held_columns = std::max(columns, 2);
  const int across = divide_up(op.y.shape[2], kSide), down = divide_up(op.y.shape[1], kSide);
  const int channel_tiles = divide_up(op.inputs(), kWidth);
  const Schedule schedule(narrow(channel_tiles * divide_up(op.outputs(), kWidth), "the tile count"),
                          narrow(op.y.shape[0] * down * across, "the step count"),
                          on.gpu().multiprocessors);
  const Args args{
      tensor_map(on, op.x,
                 {{3, kWidth}, {2, kSide + held_columns - 1}, {1, kSide + rows - 1}, {0}}),
      tensor_map(on, op.y, {{3, kWidth}, {2, kSide}, {1, kSide}, {0}}),
      op.w.squeezed(0),
      parked,
      schedule,
      rows,
      columns,
      static_cast<int>(op.pad_top),
      static_cast<int>(op.pad_left),
      across,
      down,
      static_cast<int>(op.outputs()),
      static_cast<int>(op.inputs()),
      channel_tiles};
  const Work work = work_of(on, "conv_weight_gradient_sm90", op, kWidth, kWidth);
  with_half(op.x.dtype, [&]<class T>(T) {
    on.launch(columns == 3 ? conv_weight_gradient_sm90<T, 3> : conv_weight_gradient_sm90<T, 2>,
              persistent_blocks(on, schedule.items()), args.computing() + 32, args, kSharedBytes);
  });
  on.launch(conv_add_parts_sm90, schedule.split * held_columns * kWidth / 8, args.computing(),
            args);
}

// Keeps, along one image dimension, the taps `parity`, `parity` + stride and so on, and just the
// positions of x that they read: the zeros of a ragged step would turn any other's NaN into dw's.
void keep_parity(Correlation& op, int dim, int64_t parity, int64_t stride, int64_t& pad) {
  const int64_t taps = divide_up(op.w.shape[dim + 1] - parity, stride);
  op.w = op.w.sliced(dim + 1, parity, taps, stride);
  const int64_t start = parity - pad;
  pad = divide_up(std::max<int64_t>(-start, 0), stride);
  const int64_t first = start + pad * stride;
  const int64_t held = divide_up(std::max<int64_t>(op.x.shape[dim] - first, 0), stride);
  op.x = op.x.sliced(dim, first, std::clamp<int64_t>(op.y.shape[dim] + taps - 1 - pad, 0, held),
                     stride);
}

}  // namespace

void sum_weight_gradient(Launcher& on, const Correlation& given) {
  require_narrow_extents(given);
  Correlation staged = given;
  staged.x = readable(on, given.x);
  staged.y = readable(on, given.y);
  staged.w = writable(on, given.w);
  const int64_t stride = given.stride_h, side = has_nine_taps(given) ? 3 : 2;
  float4* parked = on.reserve<float4>(on.gpu().multiprocessors * side * side * kWidth * kWidth / 4);
  for (int64_t parity = 0; parity < stride * stride; ++parity) {
    Correlation op = staged;
    keep_parity(op, 1, parity / 2, stride, op.pad_top);
    keep_parity(op, 2, parity % 2, stride, op.pad_left);
    op.x.elements() > 0 ? launch(on, op, parked) : map(on, {Formula::fill, {}, op.w});
  }
  write_back(on, staged.w, given.w);
}

}  // namespace ht::cuda::sm90

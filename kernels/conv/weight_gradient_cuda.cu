// The weight gradient of any correlation, as an implicit GEMM over pixels.
//
// Maths    dw[k, (tap, c)] = sum over pixels of dy[pixel, k] * x[pixel + tap, c], in fp32.
// Tile     256 bytes of filters by 256 bytes of (tap, c); 4 warps, a quarter each. A step takes 32
//          pixels, counted across rows and samples.
// Layout   Shared: 4 stages of dy and gathered x, a row a pixel.
// Order    The pixels are cut into slabs by shape alone, and a second kernel adds the slabs in
//          order. Tensor cores truncate their sums, which then drift toward zero, so every
//          kRunPixels a block adds its sums to memory and starts again.
#include "kernels/conv/conv_cuda.cuh"
#include "kernels/cuda/products.cuh"

namespace ht::cuda {
namespace {

constexpr int kThreads = 128, kStepPixels = 32, kRunPixels = 2048, kStages = 4;
using Layout = Tile<16>;
constexpr int kTileBytes = kStepPixels * Layout::kPitch;

struct Args {
  Window window;
  Taps taps;
  Strided<4> dy;
  float* slabs;
  int groups, filter_chunks, slab_pixels;
};

// This thread's share of each step: every fourth chunk of one pixel.
struct Copier {
  static constexpr int kPasses = Layout::kChunks / 4;
  const Args& a;
  int group, pixel, end, filter_chunk;
  Taps::Chunk taps[kPasses];
  uint32_t target;

  HT_DEVICE Copier(const Args& args, int group, int first, int end, int first_filter_chunk,
                   int first_tap_chunk)
      : a(args), group(group), end(end), filter_chunk(first_filter_chunk + threadIdx.x % 4) {
    // Neighbouring teams take rows four apart, which lie in other banks.
    const int team = threadIdx.x / 4, row = team / 8 * 8 + team % 2 * 4 + team % 8 / 2;
    pixel = first + row;
    target = Layout::offset(row, threadIdx.x % 4);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int index = first_tap_chunk + threadIdx.x % 4 + 4 * i;
      taps[i] = a.taps.locate(index, a.window);
      if (index >= a.taps.chunks) taps[i].row = INT32_MIN;  // outside from any corner
    }
  }

  HT_DEVICE void operator()(uint32_t stage) {
    const Pixel at = a.window.output(pixel), corner = a.window.corner(at);
    const std::byte* dy =
        a.dy.at(at.sample, at.row, at.column, group) + filter_chunk * kVectorBytes;
    const std::byte* x = a.window.x.at(corner.sample, corner.row, corner.column, group);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const uint32_t to = stage + Layout::moved(target, 0, 4 * i);
      copy16_or_zero_async(to, dy + 4 * i * kVectorBytes,
                           pixel < end && filter_chunk + 4 * i < a.filter_chunks);
      copy16_or_zero_async(
          to + kTileBytes, x + taps[i].offset,
          pixel < end && a.window.holds(static_cast<unsigned>(corner.row) + taps[i].row,
                                        corner.column + taps[i].column));
    }
    pixel += kStepPixels;
  }
};

// A warp's sums: 8 chunks of filters by 8 chunks of (tap, c).
template <class T>
struct Quarter {
  static constexpr int kSide = 8 * kVectorBytes / sizeof(T), M = kSide / 16, N = kSide / 8;
  const Layout tile;
  const int filter_chunk = threadIdx.x / 64 * 8, tap_chunk = threadIdx.x / 32 % 2 * 8;
  float sums[M][N][4] = {};

  HT_DEVICE void add_step(uint32_t stage) {
    const uint32_t dy = stage + filter_chunk * kVectorBytes,
                   x = stage + kTileBytes + tap_chunk * kVectorBytes;
    if constexpr (kIsHalf<T>) {
#pragma unroll
      for (int pixel = 0; pixel < kStepPixels; pixel += 16) {
        uint32_t a[M][4];
#pragma unroll
        for (int m = 0; m < M; ++m)
          load_matrices4_transposed(a[m], dy + Layout::moved(tile.across_first, pixel, 2 * m));
        add_weighted_rows<T>(tile, sums, a, x + pixel * Layout::kPitch);
      }
    } else {
#pragma unroll 1
      for (int first = 0; first < kStepPixels * Layout::kPitch; first += 8 * Layout::kPitch)
        add_eight(dy + first, x + first);
    }
  }

  // ldmatrix cannot transpose 32-bit values. So rows and columns are permuted, as `for_each_run`
  // undoes, to let a lane's operands be whole chunks.
  HT_DEVICE void add_eight(uint32_t dy, uint32_t x) {
    const int row = lane_id() / 4, column = lane_id() % 4;
    float a[2][4], b[2][4];
    if constexpr (std::is_same_v<T, Tf32>) {
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        load_shared16(a[k], dy + Layout::offset(2 * column + k, row));
        load_shared16(b[k], x + Layout::offset(2 * column + k, row));
      }
#pragma unroll
      for (int i = 0; i < M * N; ++i) {
        const int m = i / N, n = i % N;
        const auto bits = [](float value) { return __float_as_uint(value); };
        const uint32_t left[] = {bits(a[0][2 * m]), bits(a[0][2 * m + 1]), bits(a[1][2 * m]),
                                 bits(a[1][2 * m + 1])};
        const uint32_t right[] = {bits(b[0][n]), bits(b[1][n])};
        mma<T>(sums[m][n], left, right);
      }
    } else {
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        load_shared16(a[0], dy + Layout::offset(k, row));
        for (int j = 0; j < 2; ++j) load_shared16(b[j], x + Layout::offset(k, 2 * column + j));
        for_each_value(sums, [&](float& sum, int m, int h, int at) {
          sum = fmaf(a[0][2 * m + h], b[at % 2][at / 8], sum);
        });
      }
    }
  }

  // Calls visit(row, column, first, second) for each two neighbours that this lane holds.
  template <class Visit>
  HT_DEVICE void for_each_run(Visit visit) {
    for_each_row<M>([&](int m, int h) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        if constexpr (kIsHalf<T>)
          visit(row_in_warp(m, h), 8 * n + lane_id() % 4 * 2, sums[m][n][2 * h],
                sums[m][n][2 * h + 1]);
        else
          visit(lane_id() / 4 * 4 + 2 * m + h, lane_id() % 4 * 8 + 2 * n,
                sums[m][n % 2 * 2][2 * h + n / 2], sums[m][n % 2 * 2 + 1][2 * h + n / 2]);
      }
    });
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    conv_weight_gradient(const __grid_constant__ Args a) {
  constexpr int kSize = kVectorBytes / sizeof(T);
  uint32_t block = blockIdx.x;
  const int tap_chunk =
      take_digit(block, ceil_div(a.taps.chunks, Layout::kChunks)) * Layout::kChunks;
  const int filter_chunk =
      take_digit(block, ceil_div(a.filter_chunks, Layout::kChunks)) * Layout::kChunks;
  const int64_t matrix = block;
  const int group = take_digit(block, a.groups), first = block * a.slab_pixels;
  const int end = min(first + a.slab_pixels, a.window.pixels);

  Copier copier(a, group, first, end, filter_chunk, tap_chunk);
  Pipeline<kStages, 2 * kTileBytes, Copier> pipeline(copier);
  Quarter<T> quarter;
#pragma unroll 1
  for (int run = first; run < end; run += kRunPixels) {
#pragma unroll 1
    for (int pixel = run; pixel < min(run + kRunPixels, end); pixel += kStepPixels)
      quarter.add_step(pipeline.next());

    const int top = (filter_chunk + quarter.filter_chunk) * kSize,
              left = (tap_chunk + quarter.tap_chunk) * kSize;
    const int rows = a.filter_chunks * kSize, columns = a.taps.chunks * kSize;
    uint32_t width = columns;
    make_opaque(width);  // or every address is worked out before the loop, and spilled
    float* corner = a.slabs + (matrix * rows + top) * width + left;
    quarter.for_each_run([&](int row, int column, float& one, float& other) {
      if (top + row < rows && left + column < columns) {
        auto& to = *reinterpret_cast<float2*>(corner + uint64_t{width} * row + column);
        const float2 so_far = run == first ? float2{} : to;
        to = {so_far.x + one, so_far.y + other};
      }
      one = other = 0;
    });
  }
}

struct SlabArgs {
  Strided<6> slabs;
  Strided<5> w, addends[2];
  Divisor sizes[5];
  int count, elements;
};

__global__ void __launch_bounds__(256) conv_add_slabs(const SlabArgs a) {
  uint32_t index = blockIdx.x * 256 + threadIdx.x;
  if (index >= a.elements) return;
  const int c = a.sizes[4].take_digit(index), s = a.sizes[3].take_digit(index);
  const int r = a.sizes[2].take_digit(index), k = a.sizes[1].take_digit(index);
  float sum = 0;
#pragma unroll 8
  for (int slab = 0; slab < a.count; ++slab) sum += a.slabs.element<float>(slab, index, k, r, s, c);
#pragma unroll
  for (const Strided<5>& addend : a.addends)
    if (addend) sum += addend.get(index, k, r, s, c);
  a.w.set(sum, index, k, r, s, c);
}

}  // namespace

View sum_slabs(Launcher& on, const Correlation& given, bool alike_for_any_filters) {
  Staged op{given};
  op.x = readable(on, by_groups(given.x, op.groups()));
  op.y = readable(on, by_groups(given.y, op.groups()));
  Args args{Window(op),
            Taps(op),
            op.y,
            nullptr,
            static_cast<int>(op.groups()),
            static_cast<int>(chunks_of(op.y))};
  const int64_t across = ceil_div(args.taps.chunks, Layout::kChunks);
  const int64_t tiles = op.groups() * across * ceil_div(args.filter_chunks, Layout::kChunks);

  // Enough blocks to fill the largest GPU twice, but no slab so short that its sums outweigh it.
  constexpr int64_t kBlocks = 512, kShortest = 512;
  const int64_t wanted =
      std::max<int64_t>(kBlocks / (alike_for_any_filters ? across * across : tiles), 1);
  const Blocks slabs = Blocks::balanced(
      op.pixels(), std::max(divide_up(op.pixels(), wanted), kShortest), kStepPixels);
  const std::array shape{slabs.count(), op.groups(), op.y.shape[4],
                         op.taps_h(),   op.taps_w(), op.x.shape[4]};

  // One slab that looks just like w is written in its place.
  View sums = View::dense(op.w.data, DType::f32, shape);
  const bool is_w = !alike_for_any_filters && slabs.count() == 1 && op.w.dtype == DType::f32 &&
                    op.w.is_dense() && has_aligned_rows(op.w) && sums.elements() == op.w.elements();
  if (!is_w) sums = on.scratch(DType::f32, shape);
  args.slabs = reinterpret_cast<float*>(sums.data);
  args.slab_pixels = slabs.size;
  const int64_t tile_side = Layout::kChunks * kVectorBytes / size_of(op.x.dtype);
  const Work work(on, "conv_sm80", bytes_held({op.x, op.y, sums}),
                  static_cast<double>(op.pixels()) * tiles * tile_side * tile_side);
  with_products(op.x.dtype, on.gpu(), [&]<class T>(T) {
    on.launch(conv_weight_gradient<T>, slabs.count() * tiles, kThreads, args,
              kStages * 2 * kTileBytes);
  });
  return is_w ? View{} : sums;
}

void add_slabs(Launcher& on, const View& slabs, const View& w, const View& first,
               const View& second) {
  if (!slabs) return;
  SlabArgs args{slabs,
                w,
                {first, second},
                {},
                static_cast<int>(slabs.shape[0]),
                narrow(w.elements(), "the weight count")};
  for (int dim = 0; dim < 5; ++dim) args.sizes[dim] = w.shape[dim];
  const Work work(on, "sums", bytes_held({slabs, w, first, second}));
  on.launch(conv_add_slabs, ceil_div(args.elements, 256), 256, args);
}

}  // namespace ht::cuda

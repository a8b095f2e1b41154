// Attention for any dtype, head dim and mask: forward, and each gradient in a pass of its own.
//
// Maths    Each pass is out = weights(a b^T) c. Forward weighs by softmax. Backward has
//          p = exp(score - lse) and ds = p * (dout v^T - delta), and then dv = p^T dout,
//          dk = scale ds^T q and dq = scale ds k.
// Tile     A block owns 64 rows of out, 16 a warp, and up to kPieces pieces of 128 bytes of each.
//          It walks over the other sequence, and every product streams through shared memory a
//          piece at a time, so no size depends on the head dim. A wider out takes more blocks,
//          which each work out the weights again.
// Layout   Shared: 3 stages, each one piece of the block's rows and one of the others.
// Order    Along the other sequence. Each output has one owner, so there are no atomics.
#include "kernels/attention/softmax_cuda.cuh"

namespace ht::cuda {
namespace {

constexpr int kThreads = 128, kRows = 64, kStages = 3;
using Layout = Tile<8>;
constexpr int kTileBytes = kRows * Layout::kPitch;

template <class T>
constexpr int kPieces = kIsHalf<T> ? 4 : 3;
template <class T>
constexpr int kOthers = kIsHalf<T> ? 64 : 32;  // rows of b and c in a step

struct Args {
  // a b^T, then the product that makes dp if this pass has one, then c.
  Heads own[2], others[3], out;
  Scoring scoring;
  Strided<3> lse;
  const float2* statistics;
  int heads;
  float out_scale;
};

HT_BOTH int pieces_of(int chunks) { return ceil_div(chunks, Layout::kChunks); }

// Starts the copies of the pieces, in the order that the kernel takes them.
template <class T>
struct Copier {
  const Args& a;
  int batch, head, first_row, first_out_chunk, end;
  int other = 0, product = 0, chunk = 0;

  HT_DEVICE void operator()(uint32_t stage) {
    if (other >= end) return;
    const Heads& others = a.others[product];
    const int start = product == 2 ? first_out_chunk : 0;
    if (product < 2)
      RowCopier<Layout, kRows, kThreads>(a.own[product].from(batch, head, first_row, chunk))
          .copy_next(stage);
    RowCopier<Layout, kOthers<T>, kThreads>(others.from(batch, head, other, start + chunk))
        .copy_next(stage + kTileBytes);
    chunk += Layout::kChunks;
    if (start + chunk < others.chunks && (product < 2 || chunk < kPieces<T> * Layout::kChunks))
      return;
    chunk = 0;
    if (product == 2) other += kOthers<T>;
    product = product == 2 ? 0 : product == 0 && a.others[1].chunks > 0 ? 1 : 2;
  }
};

template <class T, bool kForward>
__global__ void __launch_bounds__(kThreads, 2) attention_streamed(const __grid_constant__ Args a) {
  constexpr int N = kOthers<T> / 8, kPieceN = Layout::kPitch / sizeof(T) / 8;
  const Scoring& scoring = a.scoring;
  uint32_t block = blockIdx.x;
  const int first_chunk = take_digit(block, ceil_div(pieces_of(a.out.chunks), kPieces<T>)) *
                          kPieces<T> * Layout::kChunks;
  const int first_row = take_digit(block, ceil_div(scoring.rows, kRows)) * kRows;
  const int64_t batch_head = block;
  const int head = take_digit(block, a.heads), batch = block;
  const int warp_row = threadIdx.x / 32 * 16, row = first_row + warp_row;
  const int pieces = pieces_of(a.out.chunks - first_chunk);
  const bool rows_are_queries = kForward || scoring.direction > 0;
  const int end = rows_are_queries ? scoring.end_of_keys(first_row + kRows - 1) : scoring.columns;

  Copier<T> copier{a, batch, head, first_row, first_chunk, end};
  Pipeline<kStages, 2 * kTileBytes, Copier<T>> pipeline(copier);
  const Layout tile;
  const auto add_dots = [&](float(&dots)[1][N][4], int product) {
#pragma unroll 1
    for (int chunk = 0; chunk < a.others[product].chunks; chunk += Layout::kChunks) {
      const uint32_t stage = pipeline.next();
      add_dot_products<T>(dots, WarpRows<Layout, 1>(tile, stage + warp_row * Layout::kPitch),
                          stage + kTileBytes);
    }
  };

  OnlineSoftmax<1> softmax;
  float out[kPieces<T>][1][kPieceN][4] = {};
  float earlier[kPieces<T>][1][kPieceN][4] = {}, earlier_sum[1][2] = {};  // only in fp32
  const auto rescale = [&](const float(&factor)[1][2]) {
#pragma unroll
    for (auto& piece : out) scale_rows(piece, factor);
    if constexpr (!kIsHalf<T>) {
#pragma unroll
      for (auto& piece : earlier) scale_rows(piece, factor);
      for (int h = 0; h < 2; ++h) earlier_sum[0][h] *= factor[0][h];
    }
  };
  const auto move_all = [](auto& pieces, auto& sums, auto& to_pieces, auto& to_sums) {
#pragma unroll
    for (int piece = 0; piece < kPieces<T>; ++piece) move_sums(pieces[piece], to_pieces[piece]);
    for (int h = 0; h < 2; ++h) to_sums[0][h] += sums[0][h], sums[0][h] = 0;
  };
#pragma unroll 1
  for (int other = 0; other < end; other += kOthers<T>) {
    float weights[1][N][4] = {};
    add_dots(weights, 0);
    scoring.apply(weights, batch, head, row, other);
    if constexpr (kForward) {
      softmax.weigh(weights, scoring.scale_left(), rescale);
    } else {
      float dp[1][N][4] = {};
      add_dots(dp, 1);
      const int queries = rows_are_queries ? scoring.rows : scoring.columns;
      const float2* statistics = a.statistics + batch_head * queries;
      for_each_value(weights, [&](float& x, int, int h, int column) {
        const int query =
            rows_are_queries ? row + row_in_warp(0, h) : other + column + lane_id() % 4 * 2;
        const float2 negated = statistics[min(query, queries - 1)];
        x = exp2_flushed(fmaf(x, scoring.scale_left(), negated.x));
        if (a.others[1].chunks > 0) x *= dp[0][column / 8][2 * h + column % 2] + negated.y;
      });
    }
#pragma unroll
    for (int piece = 0; piece < kPieces<T>; ++piece)
      if (piece < pieces) add_product<T>(tile, out[piece], weights, pipeline.next() + kTileBytes);
    if (!kIsHalf<T> && (other + kOthers<T>) % kShortSum == 0)
      move_all(out, softmax.sum, earlier, earlier_sum);
  }
  if constexpr (!kIsHalf<T>) move_all(earlier, earlier_sum, out, softmax.sum);

  if constexpr (kForward)
    softmax.finish(a.lse.at(batch, head, row), a.lse.steps[2],
                   a.lse && first_chunk == 0 ? scoring.rows - row : 0, rescale);
#pragma unroll
  for (int piece = 0; piece < kPieces<T>; ++piece)
    store_pairs<T>(a.out.from(batch, head, row, first_chunk + piece * Layout::kChunks), out[piece],
                   a.out_scale);
}

template <bool kForward>
void launch(Launcher& on, const Attention& op, Args args) {
  args.heads = op.q.shape[1];
  with_float(op.q.dtype, [&]<class T>(T) {
    const int64_t blocks = op.q.shape[0] * args.heads * divide_up(args.scoring.rows, kRows) *
                           divide_up(pieces_of(args.out.chunks), kPieces<T>);
    on.launch(attention_streamed<T, kForward>, blocks, kThreads, args, kStages * 2 * kTileBytes);
  });
}

}  // namespace

void attend_streamed(Launcher& on, const Attention& op) {
  launch<true>(on, op, {{op.q}, {op.k, {}, op.v}, op.out, Scoring(op), op.lse, nullptr, 0, 1});
}

void attend_streamed_backward(Launcher& on, const AttentionBackward& op, const float2* statistics) {
  const Attention& f = op.forward;
  const Scoring by_query(f), by_key = by_query.transposed();
  for (const Args& pass :
       {Args{{f.q, op.dout}, {f.k, f.v, f.k}, op.dq, by_query, {}, statistics, 0, f.desc.scale},
        Args{{f.k, f.v}, {f.q, op.dout, f.q}, op.dk, by_key, {}, statistics, 0, f.desc.scale},
        Args{{f.k}, {f.q, {}, op.dout}, op.dv, by_key, {}, statistics, 0, 1}})
    launch<false>(on, f, pass);
}

}  // namespace ht::cuda

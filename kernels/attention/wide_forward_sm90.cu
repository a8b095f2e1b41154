// Attention forward on Hopper, for heads of up to 512, such as a VAE's single one.
//
// Maths    As in forward_sm90.cu, with no mask.
// Tile     128 queries by 256 columns of the output, since 64 by 256 is what a warpgroup's
// registers
//          hold. The blocks of a row of tiles each work out the same scores.
// Layout   Shared: q stays, and k and v pass through a ring in pieces of 64 keys by 128 columns. A
//          piece is released once the next has started.
// Order    As in forward_sm90.cu.
#include "kernels/attention/softmax_sm90.cuh"

namespace ht::cuda::sm90 {
namespace {

constexpr int kRows = 128, kKeys = 64, kOutputs = 256, kPiece = 128, kSlots = 6;
constexpr int kWarps = 8, kThreads = 3 * kGroupThreads;
constexpr int kPiecesAt = 2 * kRows * kWidestHead, kPieceBytes = 2 * kKeys * kPiece;
constexpr int kBarriersAt = kPiecesAt + kSlots * kPieceBytes;
constexpr int kSharedBytes = kBarriersAt + Ring<kSlots>::kBarrierBytes + 8 + Watchdog::kBytes;
static_assert(kSharedBytes <= kSharedLimit);

struct Args {
  TensorMap q, k, v, out;
  Strided<3> lse;
  int heads, queries, keys, tiles_across;
  float scale;  // in units of log2
  int zero;
};

struct Tile {
  Head head;
  int row, column;
};

HT_DEVICE Tile locate(const Args& a) {
  uint32_t index = blockIdx.x;
  const int row = take_digit(index, ceil_div(a.queries, kRows)) * kRows;
  const int column = take_digit(index, a.tiles_across) * kOutputs;
  return {head_at(index, a.heads), row, column};
}

template <class T, int kDim>
struct Block {
  using Pieces = Ring<kSlots>;

  const Args& a;
  const uint32_t base = tile_base();
  const int key_blocks = ceil_div(a.keys, kKeys);
  Pieces pieces{base + kBarriersAt};
  const uint32_t query_full = pieces.end();
  const Watchdog watchdog{query_full + 8};

  HT_DEVICE uint32_t piece(Pieces at) const { return base + kPiecesAt + at.slot * kPieceBytes; }

  HT_DEVICE void init() const {
    pieces.init(1, kWarps);
    barrier_init(query_full, 1);
    watchdog.init(kWarps);
  }

  HT_DEVICE void load_pieces(const TensorMap& map, Head head, int block, int column, int end) {
#pragma unroll 1
    for (; column < end; column += kPiece) {
      const Pieces at = pieces.next_to_fill(kPieceBytes);
      load_tile<kKeys, kPiece>(piece(at), map, head, block * kKeys, at.full(), column);
    }
  }

  HT_DEVICE void load() {
    const Tile tile = locate(a);
    barrier_expect(query_full, 2 * kRows * kDim);
    load_tile<kRows, kDim>(base, a.q, tile.head, tile.row, query_full);
    for (int block = key_blocks - 1; block >= 0; --block) {
      load_pieces(a.k, tile.head, block, 0, kDim);
      load_pieces(a.v, tile.head, block, tile.column, tile.column + kOutputs);
    }
    watchdog.outlive();
  }

  HT_DEVICE void compute(int warp) {
    Softmax<T, kKeys> softmax(a.scale);
    float out[kOutputs / 2] = {};
    uint32_t previous_empty;

    const auto commit_piece = [&](Pieces at, bool follows_another) {
      wgmma_commit();
      if (follows_another) {
        wgmma_wait<1>();
        barrier_arrive_warp(previous_empty);
      }
      previous_empty = at.empty();
    };
    const auto start_scores = [&](int block, bool follows_values) {
      // `zero` makes the address vary. Otherwise ptxas hoists 32 descriptors, and spills them.
      const uint32_t rows = base + warp / 4 * 64 * kRowBytes + (block & a.zero);
#pragma unroll
      for (int i = 0; i < kDim / kPiece; ++i) {
        const Pieces at = pieces.next_full();
        wgmma_begin();
        multiply<T, kKeys, kPiece>(softmax.scores,
                                   summing_columns<kRows>(rows + i * 2 * kRows * kPiece),
                                   summing_columns<kKeys>(piece(at)), i > 0);
        commit_piece(at, i > 0 || follows_values);
      }
    };
    const auto start_values = [&] {
      pin(out), pin(softmax.weights);
#pragma unroll
      for (int i = 0; i < kOutputs / kPiece; ++i) {
        const Pieces at = pieces.next_full();
        wgmma_begin();
        multiply<T, kPiece, kKeys>(out + i * kPiece / 2, softmax.weights,
                                   summing_rows<kKeys>(piece(at)));
        commit_piece(at, i > 0);
      }
    };

    barrier_wait(query_full, 0);
    start_scores(0, false);
    wgmma_wait<0>(softmax.scores);
    barrier_arrive_warp(previous_empty);
    softmax.hide_past(a.keys - (key_blocks - 1) * kKeys);
    softmax.start();
#pragma unroll 1
    for (int block = 1; block < key_blocks; ++block) {
      start_values();
      start_scores(block, true);
      wgmma_wait<0>(softmax.scores, out, softmax.weights);
      barrier_arrive_warp(previous_empty);
      softmax.update(out);
    }
    start_values();
    wgmma_wait<0>(out, softmax.weights);

    const Tile tile = locate(a);
    const int row = tile.row + kWarpRows * warp;
    const uint32_t rows = base + kWarpRows * warp * kRowBytes;
    float inverse[2];
    softmax.finish(inverse, a.lse, tile.head, row, tile.column == 0 ? a.queries : 0);
    stage_rows<T, kRows>(rows, out, inverse);
    send_staged([&] { store_tile<kRows, kOutputs>(a.out, tile.head, row, rows, tile.column); });
    wait_stores_read();
    watchdog.leave();
  }
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    attention_wide_forward_sm90(const __grid_constant__ Args a) {
  Block<T, kDim> block{a};
  init_barriers([&] { block.init(); });
  const int warp = warp_id();
  if (warp >= kWarps) {
    shrink_registers<24>();
    if (warp == kWarps && elect_one()) block.load();
  } else {
    grow_registers<240>();
    block.compute(warp);
  }
}

}  // namespace

void attend_wide(Launcher& on, const Attention& op) {
  const Args args{map_rows(on, op.q, kRows),
                  map_rows(on, op.k, kKeys),
                  map_rows(on, op.v, kKeys),
                  map_rows(on, op.out, kWarpRows),
                  op.lse,
                  static_cast<int>(op.q.shape[1]),
                  static_cast<int>(op.queries()),
                  static_cast<int>(op.keys()),
                  static_cast<int>(divide_up(op.value_dim(), kOutputs)),
                  op.desc.scale * kLog2E};
  with_half(op.q.dtype, [&]<class T>(T) {
    const auto kernel = op.key_dim() <= 256   ? attention_wide_forward_sm90<T, 256>
                        : op.key_dim() <= 384 ? attention_wide_forward_sm90<T, 384>
                                              : attention_wide_forward_sm90<T, kWidestHead>;
    on.launch(kernel,
              op.q.shape[0] * args.heads * args.tiles_across * divide_up(op.queries(), kRows),
              kThreads, args, kSharedBytes);
  });
}

}  // namespace ht::cuda::sm90

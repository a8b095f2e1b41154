// Attention backward on Hopper, for heads of up to 512.
//
// Maths    As in backward_sm90.cu, with no mask. No warpgroup could hold a tile's dk and dv, and
//          making the weights again for each part of them would take 2.6 times the work. So p and
//          ds pass through the workspace, a span of queries by a span of keys at a time.
// Tile     Weights: 128 queries by 128 keys. Gradients: 128 rows by 192 or 256 columns, of dq, dk
// and
//          dv in one launch. Blocks are persistent, with two computing warpgroups of 64 rows.
// Layout   Shared: a stage holds 64 terms of both operands. The weights leave through a tile each.
// Order    Spans are cut by length alone. Each output has one owner, which adds them in order.
#include "kernels/attention/tiles_sm90.cuh"

namespace ht::cuda::sm90 {
namespace {

constexpr int kSide = 128, kTerms = 64, kWarps = 8, kComputing = 32 * kWarps;
constexpr int kThreads = kComputing + 32;
constexpr int kPanelBytes = kSide * kRowBytes, kGroupBytes = 64 * kRowBytes;
// Two spans of this length give each of an H100's multiprocessors three tiles of gradients.
constexpr int64_t kLongestSpan = 8192;

template <int Slots, int StageBytes, int SpareBytes = 0>
struct Stages {
  static constexpr int kSpareAt = Slots * StageBytes, kBarriersAt = kSpareAt + SpareBytes;
  static constexpr int kBytes = StageBytes;
  static constexpr int kSharedBytes = kBarriersAt + Ring<Slots>::kBarrierBytes + Watchdog::kBytes;
  static_assert(kSharedBytes <= kSharedLimit);

  const uint32_t base = tile_base();
  Ring<Slots> ring{base + kBarriersAt};
  const Watchdog watchdog{ring.end()};

  HT_DEVICE uint32_t operator[](uint32_t slot) const { return base + slot * StageBytes; }

  // For each of this block's tiles, one thread calls load(tile) and eight warps compute(tile,
  // warp).
  template <class Load, class Compute>
  HT_DEVICE void run(int tiles, const Load& load, const Compute& compute) {
    init_barriers([&] { ring.init(1, kWarps), watchdog.init(kWarps); });
    const int warp = warp_id();
    if (warp < kWarps) {
      for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) compute(tile, warp);
      if constexpr (SpareBytes > 0) wait_stores_read();
      watchdog.leave();
    } else if (elect_one()) {
      for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) load(tile);
      watchdog.outlive();
    }
  }
};

struct Span {
  int first, count;
  HT_BOTH int tiles() const { return ceil_div(count, kSide); }
};

enum Weight { kP, kDs };  // the first dimension of the weights, [2, heads, queries, keys]

struct WeightArgs {
  TensorMap by_query[2], by_key[2];  // q and k, then dout and v
  const float2* statistics;
  int terms[2];
  int heads, all_queries;
  float scale;  // in units of log2
  Span flat_heads, queries, keys;
  TensorMap weights;
};

using WeightStages = Stages<5, 2 * kPanelBytes, 4 * kPanelBytes>;

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    attention_wide_weights_sm90(const __grid_constant__ WeightArgs a) {
  struct Tile {
    int key, query, head;  // within the spans
  };
  const auto locate = [&](uint32_t index) {
    return Tile{take_digit(index, a.keys.tiles()) * kSide,
                take_digit(index, a.queries.tiles()) * kSide, static_cast<int>(index)};
  };
  WeightStages stages;
  const auto load = [&](int index) {
    const Tile tile = locate(index);
    const Head head = head_at(a.flat_heads.first + tile.head, a.heads);
    for (int product = 0; product < 2; ++product)
      for (int term = 0; term < a.terms[product]; term += kTerms) {
        const auto at = stages.ring.next_to_fill(stages.kBytes);
        load_tile<kSide, kTerms>(stages[at.slot], a.by_query[product], head,
                                 a.queries.first + tile.query, at.full(), term);
        load_tile<kSide, kTerms>(stages[at.slot] + kPanelBytes, a.by_key[product], head,
                                 a.keys.first + tile.key, at.full(), term);
      }
  };
  const auto compute = [&](int index, int warp) {
    const Tile tile = locate(index);
    const int row = tile.query + kWarpRows * warp;
    float2 negated[2];
    for (int h = 0; h < 2; ++h)
      negated[h] = a.statistics[int64_t{a.flat_heads.first + tile.head} * a.all_queries +
                                min(a.queries.first + row + row_in_warp(0, h), a.all_queries - 1)];
    float p[kSide / 2] = {}, ds[kSide / 2] = {};
    const auto add_dots = [&](float(&dots)[kSide / 2], int terms) {
      multiply_steps(stages.ring, ceil_div(terms, kTerms), dots, [&](uint32_t slot) {
        multiply<T, kSide, kTerms>(dots,
                                   summing_columns<kSide>(stages[slot] + warp / 4 * kGroupBytes),
                                   summing_columns<kSide>(stages[slot] + kPanelBytes));
      });
    };
    add_dots(p, a.terms[0]);
    add_dots(ds, a.terms[1]);

    // A key past the end scores 0, so its weight could be infinite.
    const int valid = a.keys.count - tile.key - lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) {
      p[i] =
          i / 4 * 8 + i % 2 < valid ? exp2_flushed(fmaf(p[i], a.scale, negated[i / 2 % 2].x)) : 0;
      ds[i] = p[i] * (ds[i] + negated[i / 2 % 2].y);
    }
    const uint32_t rows = stages.base + stages.kSpareAt + kWarpRows * warp * kRowBytes;
    wait_stores_read();
    __syncwarp();
    stage_rows<T, kSide>(rows, p, {1, 1});
    stage_rows<T, kSide>(rows + 2 * kPanelBytes, ds, {1, 1});
    send_staged([&] {
      store_tile<kSide, kSide>(a.weights, {kP, tile.head}, row, rows, tile.key);
      store_tile<kSide, kSide>(a.weights, {kDs, tile.head}, row, rows + 2 * kPanelBytes, tile.key);
    });
  };
  stages.run(a.flat_heads.count * a.queries.tiles() * a.keys.tiles(), load, compute);
}

// out = factor * weights others, plus what earlier spans of the terms have left.
struct Gradient {
  TensorMap others;
  Heads out;
  int all_terms, tiles_across;
  Weight weight;
  float factor;
  float4* parked;
  Span rows, terms;

  HT_BOTH int tiles() const { return rows.tiles() * tiles_across; }
};

struct GradientArgs {
  Gradient gradients[3];  // dq, whose rows are the weights' rows; then dk and dv
  int heads, tiles_per_head;
  Span flat_heads;
  TensorMap weights;
};

template <int kColumns>
using GradientStages = Stages<4, kPanelBytes + 2 * kTerms * kColumns>;

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, 1)
    attention_wide_gradients_sm90(const __grid_constant__ GradientArgs a) {
  struct Tile {
    int gradient, head, index, row, column;
  };
  const auto locate = [&](uint32_t index) {
    int gradient = 0, rest = take_digit(index, a.tiles_per_head);
    while (rest >= a.gradients[gradient].tiles()) rest -= a.gradients[gradient++].tiles();
    const int across = a.gradients[gradient].tiles_across;
    return Tile{gradient, static_cast<int>(index), rest, rest / across * kSide,
                rest % across * kColumns};
  };
  GradientStages<kColumns> stages;
  const auto load = [&](int index) {
    const Tile tile = locate(index);
    const Gradient& g = a.gradients[tile.gradient];
    const Head head = head_at(a.flat_heads.first + tile.head, a.heads);
    for (int term = 0; term < g.terms.count; term += kTerms) {
      const auto at = stages.ring.next_to_fill(stages.kBytes);
      for (int group = 0; group < 2; ++group) {
        const int row = tile.row + 64 * group;
        load_box(stages[at.slot] + group * kGroupBytes, a.weights, at.full(),
                 tile.gradient == 0 ? term : row, tile.gradient == 0 ? row : term, tile.head,
                 g.weight);
      }
      load_tile<kTerms, kColumns>(stages[at.slot] + kPanelBytes, g.others, head,
                                  g.terms.first + term, at.full(), tile.column);
    }
  };
  const auto compute = [&](int index, int warp) {
    const Tile tile = locate(index);
    const Gradient& g = a.gradients[tile.gradient];
    float sums[kColumns / 2] = {};
    const auto add_products = [&](auto weights_at) {
      multiply_steps(stages.ring, ceil_div(g.terms.count, kTerms), sums, [&](uint32_t slot) {
        multiply<T, kColumns, kTerms>(sums, weights_at(stages[slot] + warp / 4 * kGroupBytes),
                                      summing_rows<kTerms>(stages[slot] + kPanelBytes));
      });
    };
    if (tile.gradient == 0)
      add_products([](uint32_t address) { return summing_columns<64>(address); });
    else
      add_products([](uint32_t address) { return summing_rows<64>(address); });

    float4* parked = g.parked +
                     (int64_t{tile.head} * g.tiles() + tile.index) * (kSide * kColumns / 4) +
                     threadIdx.x;
    if (g.terms.first > 0) add_parked_sums(parked, kComputing, sums);
    if (g.terms.first + g.terms.count < g.all_terms) return park_sums(parked, kComputing, sums);
    const Head head = head_at(a.flat_heads.first + tile.head, a.heads);
    store_pairs<T>(g.out.from(head.batch, head.head, g.rows.first + tile.row + kWarpRows * warp,
                              tile.column / 8),
                   reinterpret_cast<const float(&)[1][kColumns / 8][4]>(sums), g.factor);
  };
  stages.run(a.flat_heads.count * a.tiles_per_head, load, compute);
}

Span span_of(Range range) { return {static_cast<int>(range.first), static_cast<int>(range.count)}; }

template <class T, int kColumns>
void launch(Launcher& on, const AttentionBackward& op) {
  const Attention& f = op.forward;
  const Blocks queries = Blocks::balanced(f.queries(), kLongestSpan, kSide);
  const Blocks keys = Blocks::balanced(f.keys(), kLongestSpan, kSide);
  const Blocks flat_heads =
      Blocks::balanced(narrow(f.q.shape[0] * f.q.shape[1], "the batch times the head count"),
                       kLongestSpan * kLongestSpan / (queries.size * keys.size));
  const View weights =
      on.scratch(f.q.dtype, std::array<int64_t, 4>{2, flat_heads.size, queries.size, keys.size});
  const int heads = f.q.shape[1];

  const auto parked_count = [&](const Gradient& g, int64_t rows) {
    return flat_heads.size * rows * g.tiles_across * kColumns / 4;
  };
  const auto gradient = [&](const View& out, Weight weight, const View& others, float factor,
                            const Blocks& terms, int64_t parked_rows) {
    Gradient g{map_rows(on, others, kTerms),
               out,
               static_cast<int>(terms.total),
               static_cast<int>(divide_up(out.shape[3], kColumns)),
               weight,
               factor};
    g.parked = on.reserve<float4>(terms.count() > 1 ? parked_count(g, parked_rows) : 0);
    return g;
  };
  // The keys' spans go round outermost, so only dq waits whole.
  const Gradient dq = gradient(op.dq, kDs, f.k, f.desc.scale, keys, queries.count() * queries.size);
  GradientArgs sums{.gradients = {dq, gradient(op.dk, kDs, f.q, f.desc.scale, queries, keys.size),
                                  gradient(op.dv, kP, op.dout, 1, queries, keys.size)},
                    .heads = heads};
  WeightArgs weigh{.by_query = {map_rows(on, f.q, kSide), map_rows(on, op.dout, kSide)},
                   .by_key = {map_rows(on, f.k, kSide), map_rows(on, f.v, kSide)},
                   .statistics = prepare_statistics(on, op),
                   .terms = {static_cast<int>(f.key_dim()), static_cast<int>(f.value_dim())},
                   .heads = heads,
                   .all_queries = static_cast<int>(f.queries()),
                   .scale = f.desc.scale * kLog2E};

  for (int64_t index = 0; index < flat_heads.count() * keys.count() * queries.count(); ++index) {
    Digits digits(index);
    weigh.queries = span_of(digits.take(queries));
    weigh.keys = span_of(digits.take(keys));
    weigh.flat_heads = sums.flat_heads = span_of(digits.take(flat_heads));
    const View used = weights.sliced(2, 0, weigh.queries.count)
                          .sliced(3, 0, round_up(weigh.keys.count, kChannelMultiple));
    weigh.weights = map_rows(on, used, kWarpRows);
    sums.weights = map_rows(on, used, kTerms);
    sums.gradients[0].parked = dq.parked + parked_count(dq, weigh.queries.first);
    sums.tiles_per_head = 0;
    for (Gradient& g : sums.gradients) {
      g.rows = &g == sums.gradients ? weigh.queries : weigh.keys;
      g.terms = &g == sums.gradients ? weigh.keys : weigh.queries;
      sums.tiles_per_head += g.tiles();
    }
    const int64_t count = sums.flat_heads.count;
    on.launch(attention_wide_weights_sm90<T>,
              persistent_blocks(on, count * weigh.queries.tiles() * weigh.keys.tiles()), kThreads,
              weigh, WeightStages::kSharedBytes);
    on.launch(attention_wide_gradients_sm90<T, kColumns>,
              persistent_blocks(on, count * sums.tiles_per_head), kThreads, sums,
              GradientStages<kColumns>::kSharedBytes);
  }
}

}  // namespace

void attend_wide_backward(Launcher& on, const AttentionBackward& op) {
  const int64_t dim = widest_dim(op.forward);
  with_half(op.dq.dtype, [&]<class T>(T) {
    round_up(dim, 192) < round_up(dim, 256) ? launch<T, 192>(on, op) : launch<T, 256>(on, op);
  });
}

}  // namespace ht::cuda::sm90

// Attention in tiles of 64 keys by 64 queries, with an online softmax.
//
// Layout   Scores, outputs and dq are held transposed, a column a query. Keys and values are then
//          the micro-kernel's broadcast operand, and need no transposing.
// Order    A query adds up key blocks in order, and a key adds up query blocks in order. Backward
//          does a head in one task. For heads that would leave threads idle, it does dq and dk, dv
//          in separate tasks that each work out the scores; both ways give the same bits.
#include <limits>

#include "kernels/attention/attention.hpp"
#include "kernels/attention/softmax_simd.hpp"
#include "kernels/simd/product.hpp"
#include "kernels/simd/scratch.hpp"
#include "kernels/simd/tiles.hpp"

namespace ht {
namespace {

constexpr int64_t kKeyBlock = 64;

struct Head {
  int64_t sample, index;
  // The given rows of a [B,H,L,D] view.
  Matrix rows(const View& view, Range range) const {
    return Matrix::of(view, sample, index, range.first);
  }
  Lines lines(const LinePattern& pattern, int64_t row) const {
    return pattern.at(sample, index, row);
  }
};

// With a stride of this many floats, a block's rows would crowd into a few sets of the cache.
bool crowds_the_cache(int64_t stride) { return stride % 128 == 0; }

int64_t packed_stride(int64_t dims) {
  const int64_t stride = round_up(dims, kMaxLanes);
  return stride + (crowds_the_cache(stride) ? kMaxLanes : 0);
}

// A block of keys or values.
struct Rows {
  const float* data;
  int64_t stride, dims;
};

// Which of the two will be added up over the keys.
enum class Summed : uint8_t { keys, values, neither };

struct Scored {
  ScoreTile tile;
  Rows keys, values;
};

// What forward and backward share: the scratch for a tile of scores, and the way to fill it.
class Scorer {
 public:
  Scorer(const Attention& attention, Cpu on)
      : op(attention),
        cpu(on),
        products(simd_table<ProductKernels>(on)),
        tiles(simd_table<TileKernels>(on)),
        softmax(simd_table<SoftmaxKernels>(on)),
        query_blocks{op.queries(), kQueryBlock},
        key_lines(op.k, {1, 1, kKeyBlock, op.key_dim()}),
        value_lines(op.v, {1, 1, kKeyBlock, op.value_dim()}),
        query_lines(op.q, {1, 1, kQueryBlock, op.key_dim()}),
        out_lines(op.out, {1, 1, kQueryBlock, op.value_dim()}),
        key_stride(packed_stride(op.key_dim())),
        value_stride(packed_stride(op.value_dim())),
        query_columns(reserve(op.key_dim() * kTilePitch)),
        key_rows(reserve(kKeyBlock * key_stride)),
        value_rows(reserve(kKeyBlock * value_stride)),
        scores(reserve(kKeyBlock * kTilePitch)),
        mask(reserve(op.mask ? kKeyBlock * kTilePitch : 0)) {}

  size_t workspace_bytes() const { return layout.bytes(); }

 protected:
  Slot<float> reserve(int64_t floats) { return reserve_each(layout, floats, cpu); }
  int64_t heads() const { return op.q.shape[0] * op.q.shape[1]; }
  Head head(int64_t index) const { return {index / op.q.shape[1], index % op.q.shape[1]}; }

  // Past this, every key is hidden from these queries: by a causal mask, or as a text's padding.
  int64_t visible_keys(Scratch scratch, Head head, Range queries) const {
    int64_t end = op.desc.causal == 0
                      ? op.keys()
                      : std::clamp<int64_t>(queries.end() + op.desc.causal_offset, 0, op.keys());
    if (!op.mask || op.masks_by_query) return end;
    const float hidden =
        op.mask.dtype == DType::boolean ? 0 : -std::numeric_limits<float>::infinity();
    while (end > 0) {
      const int64_t first = std::max<int64_t>(end - kKeyBlock, 0);
      tiles.pack(head.rows(op.mask, queries).from(0, first), scratch[mask], 0, 1, end - first);
      for (; end > first; --end)
        if (scratch[mask][end - 1 - first] != hidden) return end;
    }
    return 0;
  }

  void pack_columns(const View& view, Head head, Range queries, float* to) const {
    tiles.pack(head.rows(view, queries).transposed(), to, kTilePitch, view.shape[3], queries.count);
  }

  // Scaled now, so that the scores need no pass of their own.
  void pack_queries(Scratch scratch, Head head, Range queries) const {
    pack_columns(op.q, head, queries, scratch[query_columns]);
    softmax.scale({scratch[query_columns], op.key_dim(), queries.count}, op.desc.scale);
  }

  // Where they lie, if the micro-kernel can read them there. A dot product reads a few rows at a
  // time, but a sum over keys goes down them all.
  Rows rows_of(const View& view, Head head, Range keys, bool is_summed, float* spare) const {
    const Matrix given = head.rows(view, keys);
    const int64_t dims = view.shape[3];
    if (given.is_plain() && !(is_summed && crowds_the_cache(given.row_stride)))
      return {reinterpret_cast<const float*>(given.data), given.row_stride, dims};
    tiles.pack(given, spare, packed_stride(dims), keys.count, dims);
    return {spare, packed_stride(dims), dims};
  }

  // to[key, query] = rows[key] . columns[query]
  void dot_products(Rows rows, const float* columns, ScoreTile to, Lines later) const {
    products.multiply({.a = rows.data,
                       .a_row_stride = rows.stride,
                       .b = columns,
                       .b_step = kTilePitch,
                       .c = to.scores,
                       .c_stride = kTilePitch,
                       .rows = to.keys,
                       .cols = to.queries,
                       .depth = rows.dims,
                       .later = later});
  }

  // columns[query] += sum over keys of weights[key, query] * rows[key]
  void add_over_keys(Rows rows, ScoreTile weights, float* columns, Lines later) const {
    products.multiply({.a = rows.data,
                       .a_row_stride = 1,
                       .a_step = rows.stride,
                       .b = weights.scores,
                       .b_step = kTilePitch,
                       .c = columns,
                       .c_stride = kTilePitch,
                       .rows = rows.dims,
                       .cols = weights.queries,
                       .depth = weights.keys,
                       .accumulate = true,
                       .later = later});
  }

  // Needs query_columns.
  Scored score(Scratch scratch, Head head, Range queries, Range keys, Summed summed) const {
    const ScoreTile tile{scratch[scores], keys.count, queries.count};
    const Scored scored{tile, rows_of(op.k, head, keys, summed == Summed::keys, scratch[key_rows]),
                        rows_of(op.v, head, keys, summed == Summed::values, scratch[value_rows])};
    dot_products(scored.keys, scratch[query_columns], tile,
                 keys.end() < op.keys() ? head.lines(key_lines, keys.end())
                                        : head.lines(query_lines, queries.end()));
    const Matrix masked = head.rows(op.mask, queries).from(0, keys.first);
    if (masked && op.masks_by_query)
      tiles.pack(masked.transposed(), scratch[mask], kTilePitch, keys.count, queries.count);
    else if (masked)
      tiles.pack(masked, scratch[mask], 0, 1, keys.count);
    softmax.hide(
        tile, {masked ? scratch[mask] : nullptr, op.masks_by_query, op.mask.dtype == DType::boolean,
               op.desc.causal != 0, queries.first + op.desc.causal_offset - keys.first});
    return scored;
  }

  Attention op;
  Cpu cpu;
  const ProductKernels& products;
  const TileKernels& tiles;
  const SoftmaxKernels& softmax;
  Blocks query_blocks;
  LinePattern key_lines, value_lines, query_lines, out_lines;
  int64_t key_stride, value_stride;
  WorkspaceLayout layout;
  Slot<float> query_columns, key_rows, value_rows, scores, mask;
};

class Forward : public Scorer {
 public:
  Forward(const Attention& attention, Cpu on)
      : Scorer(attention, on), out_columns_(reserve(op.value_dim() * kTilePitch)) {}

  void operator()(std::byte* workspace) const {
    cpu.parallel_for(heads() * query_blocks.count(), [&](int64_t task, int thread) {
      Digits digits(task);
      const Range queries = digits.take(query_blocks);
      attend({workspace, thread}, head(digits.rest()), queries);
    });
  }

 private:
  void attend(Scratch scratch, Head head, Range queries) const {
    float largest[kQueryBlock];
    float total[kQueryBlock] = {};
    const RunningSoftmax running{largest, total, scratch[out_columns_], op.value_dim()};
    std::ranges::fill(largest, -std::numeric_limits<float>::infinity());
    std::fill_n(running.out, running.dims * kTilePitch, 0.F);
    pack_queries(scratch, head, queries);

    const Blocks key_blocks{visible_keys(scratch, head, queries), kKeyBlock};
    for (int64_t block = 0; block < key_blocks.count(); ++block) {
      const auto [tile, keys, values] =
          score(scratch, head, queries, key_blocks[block], Summed::values);
      softmax.absorb(tile, running);
      add_over_keys(values, tile, running.out,
                    block + 1 < key_blocks.count()
                        ? head.lines(value_lines, key_blocks[block].end())
                        : head.lines(out_lines, queries.first));
    }

    softmax.normalise(running, queries.count);
    tiles.copy(Matrix::of_floats(running.out, kTilePitch).transposed(), head.rows(op.out, queries),
               queries.count, running.dims);
    if (op.lse)
      tiles.copy(Matrix::of_floats(largest), head.rows(op.lse, queries), 1, queries.count);
  }

  Slot<float> out_columns_;
};

class Backward : public Scorer {
 public:
  Backward(const AttentionBackward& backward, Cpu on)
      : Scorer(backward.forward, on),
        dout_(backward.dout),
        dq_(backward.dq),
        dk_(backward.dk),
        dv_(backward.dv),
        wanted_{backward.wants_dq, backward.wants_dk_and_dv},
        whole_heads_(count_whole_heads()),
        key_spans_{op.keys(), 4 * kKeyBlock},
        query_rows_(reserve(kQueryBlock * key_stride)),
        dout_rows_(reserve(kQueryBlock * value_stride)),
        dout_columns_(reserve(op.value_dim() * kTilePitch)),
        dq_columns_(reserve(std::max(op.key_dim(), op.value_dim()) * kTilePitch)),
        gradients_(reserve(kKeyBlock * kTilePitch)),
        dk_rows_(reserve(keys_a_task() * key_stride)),
        dv_rows_(reserve(keys_a_task() * value_stride)) {}

  void operator()(std::byte* workspace) const {
    const Range all_keys{0, op.keys()};
    const int64_t tasks_a_head = key_spans_.count() + query_blocks.count();
    const int64_t tasks = whole_heads_ + (heads() - whole_heads_) * tasks_a_head;
    cpu.parallel_for(tasks, [&](int64_t task, int thread) {
      const Scratch scratch{workspace, thread};
      if (task < whole_heads_) return sweep_queries(scratch, head(task), all_keys, true);
      Digits digits(task - whole_heads_);
      const int64_t part = digits.take(tasks_a_head);
      const Head split = head(whole_heads_ + digits.rest());
      if (part < key_spans_.count()) {
        if (wanted_.dkv) sweep_queries(scratch, split, key_spans_[part], false);
      } else if (wanted_.dq) {
        sweep_keys(scratch, split, query_blocks[part - key_spans_.count()], all_keys,
                   {.dq = true, .dkv = false});
      }
    });
  }

 private:
  struct Wanted {
    bool dq, dkv;
  };

  // Splitting a head takes 7 matrix products in place of 5.
  int64_t count_whole_heads() const {
    if (!wanted_.dq || !wanted_.dkv) return 0;
    const int64_t last_round = heads() % cpu.threads;
    return 7 * last_round < int64_t{5} * cpu.threads ? heads() - last_round : heads();
  }

  int64_t keys_a_task() const { return whole_heads_ > 0 ? op.keys() : key_spans_.size; }

  // Writes dk and dv for the keys, and dq too if they are all the keys.
  void sweep_queries(Scratch scratch, Head head, Range keys, bool wants_dq) const {
    std::fill_n(scratch[dk_rows_], keys.count * key_stride, 0.F);
    std::fill_n(scratch[dv_rows_], keys.count * value_stride, 0.F);
    for (int64_t block = 0; block < query_blocks.count(); ++block)
      if (wants_dq || visible_keys(scratch, head, query_blocks[block]) > keys.first)
        sweep_keys(scratch, head, query_blocks[block], keys, {.dq = wants_dq, .dkv = true});
    tiles.copy(Matrix::of_floats(scratch[dk_rows_], key_stride), head.rows(dk_, keys), keys.count,
               op.key_dim());
    tiles.copy(Matrix::of_floats(scratch[dv_rows_], value_stride), head.rows(dv_, keys), keys.count,
               op.value_dim());
  }

  void sweep_keys(Scratch scratch, Head head, Range queries, Range span, Wanted wanted) const {
    float lse[kQueryBlock];
    float dots[kQueryBlock];
    float* dq = scratch[dq_columns_];
    tiles.pack(head.rows(op.lse, queries), lse, 0, 1, queries.count);
    pack_queries(scratch, head, queries);
    pack_columns(dout_, head, queries, scratch[dout_columns_]);
    pack_columns(op.out, head, queries, dq);
    softmax.column_dots(dq, scratch[dout_columns_], op.value_dim(), queries.count, dots);
    std::fill_n(dq, op.key_dim() * kTilePitch, 0.F);
    if (wanted.dkv) {
      tiles.pack(head.rows(op.q, queries), scratch[query_rows_], key_stride, queries.count,
                 op.key_dim());
      tiles.pack(head.rows(dout_, queries), scratch[dout_rows_], value_stride, queries.count,
                 op.value_dim());
    }

    const int64_t end = std::min(span.end(), visible_keys(scratch, head, queries));
    for (int64_t first = span.first; first < end; first += kKeyBlock) {
      const auto [tile, keys, values] =
          score(scratch, head, queries, {first, std::min(kKeyBlock, end - first)},
                wanted.dq ? Summed::keys : Summed::neither);
      const ScoreTile gradients{scratch[gradients_], tile.keys, tile.queries};
      dot_products(values, scratch[dout_columns_], gradients,
                   head.lines(value_lines, first + kKeyBlock));
      softmax.differentiate(tile, gradients.scores, lse, dots, op.desc.scale);
      if (wanted.dq) add_over_keys(keys, gradients, dq, {});
      if (!wanted.dkv) continue;
      add_over_queries(tile, scratch[dout_rows_], value_stride, op.value_dim(),
                       scratch[dv_rows_] + (first - span.first) * value_stride);
      add_over_queries(gradients, scratch[query_rows_], key_stride, op.key_dim(),
                       scratch[dk_rows_] + (first - span.first) * key_stride);
    }
    if (wanted.dq)
      tiles.copy(Matrix::of_floats(dq, kTilePitch).transposed(), head.rows(dq_, queries),
                 queries.count, op.key_dim());
  }

  // sums[key] += sum over queries of weights[key, query] * rows[query]
  void add_over_queries(ScoreTile weights, const float* rows, int64_t stride, int64_t dims,
                        float* sums) const {
    products.multiply({.a = weights.scores,
                       .a_row_stride = kTilePitch,
                       .b = rows,
                       .b_step = stride,
                       .c = sums,
                       .c_stride = stride,
                       .rows = weights.keys,
                       .cols = dims,
                       .depth = weights.queries,
                       .accumulate = true,
                       .next = sums + kKeyBlock * stride,
                       .next_floats = kKeyBlock * stride});
  }

  View dout_, dq_, dk_, dv_;
  Wanted wanted_;
  int64_t whole_heads_;
  Blocks key_spans_;
  Slot<float> query_rows_, dout_rows_, dout_columns_, dq_columns_, gradients_, dk_rows_, dv_rows_;
};

}  // namespace

Plan plan_on_cpu(const Attention& op, Cpu cpu) {
  return Plan::of(Forward(op, cpu.for_work(op.multiply_adds())));
}

Plan plan_on_cpu(const AttentionBackward& op, Cpu cpu) {
  return Plan::of(Backward(op, cpu.for_work(2.5 * op.forward.multiply_adds())));
}

}  // namespace ht

// Attention backward in half precision, for heads of up to 128. Repeatable.
//
// Maths    p = exp(scale * q k^T + mask - lse), ds = p * (dout v^T - delta);
//          dv = p^T dout, dk = scale * ds^T q, dq = scale * ds k. Five products, in one pass.
// Tile     A block owns kKeys keys and walks over the queries, kQueries at a time. A warp computes
//          p^T and ds^T for its own keys, so both feed dv and dk straight from registers. Only ds^T
//          crosses shared memory, for the tile's share of dq.
// Layout   Shared: K, one stage of Q, dout and their statistics, and ds^T. The next stage loads
//          during the dq product. V is in registers.
// Order    dq: the blocks of one head form a chain, and each adds to a tile of fp32 sums only after
//          the block before it. dk, dv: in query order; when one block holds all the keys, in
//          splits of a fixed length, added in order. Nothing depends on the batch or the device.
// Progress A block's work is named by a ticket that it draws on starting, and it waits only for a
//          lower ticket, whose holder is running or done. Any block scheduler will do.
#include "kernels/attention/resident_backward_cuda.cuh"

namespace ht::cuda {
namespace {

using namespace backward;

template <class T, class Config, class C = Derived<Config>>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm) attention_backward(const Args a) {
  using Layout = typename C::Layout;
  const uint32_t shared = dynamic_shared_base();
  ChainLink link(a, shared);
  uint32_t chain = link.chain;
  const int first_query = take_digit(chain, a.splits) * a.split_queries;
  const int64_t batch_head = chain;
  const int head = take_digit(chain, a.heads), batch = chain;
  const int queries = min(a.split_queries, a.q.length - first_query);
  const int first_key = link.key_block * C::kKeys, keys = a.k.length - first_key;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), warp_row = warp * C::kWarpKeys;
  const int dq_row = warp % C::kDqRowWarps * C::kDqRows,
            dq_chunk = warp / C::kDqRowWarps * C::kDqColumns / 8;
  const Layout tile;

  using KeyCopier = RowCopier<Layout, C::kKeys, C::kThreads>;
  KeyCopier(a.k.from(batch, head, first_key)).copy_next(shared);
  KeyCopier(a.v.from(batch, head, first_key)).copy_next(shared + C::kV);
  const auto split_of = [&](const Heads& heads) {
    Rows rows = heads.from(batch, head, first_query);
    rows.count = queries;
    return rows;
  };
  RowCopier<Layout, C::kQueries, C::kThreads> q(split_of(a.q)), dout(split_of(a.dout));
  const float2* statistics = a.statistics + batch_head * a.q.length + first_query;
  const auto copy_stage = [&](int index) {
    q.copy_next(shared + C::kQ);
    dout.copy_next(shared + C::kDout);
    const int query = index * C::kQueries + threadIdx.x;
    if (threadIdx.x < C::kQueries) {
      copy4_or_zero_async(shared + C::kLse + 4 * threadIdx.x, &statistics[query].x,
                          query < queries);
      copy4_or_zero_async(shared + C::kDelta + 4 * threadIdx.x, &statistics[query].y,
                          query < queries);
    }
    commit_copies();
  };
  copy_stage(0);
  wait_copies<0>();
  __syncthreads();

  KeyGradients<T, C> gradients(tile, shared, warp_row);
  const uint32_t ds_lane = C::DsLayout::moved(typename C::DsLayout().across_first, 0, dq_row / 8);
  const int tiles = ceil_div(queries, C::kQueries);
  const int64_t first_tile = batch_head * ceil_div(a.q.length, C::kQueries);
#pragma unroll 1
  for (int index = 0; index < tiles; ++index) {
    wait_copies<0>();
    __syncthreads();
    link.publish(index);
#pragma unroll(C::kMasked ? 1 : C::kQueries / C::kStep)
    for (int query = 0; query < C::kQueries; query += C::kStep) {
      gradients.add_step(shared, query, [&](auto& dots) {
        if constexpr (C::kMasked)
          a.by_key.apply(dots, batch, head, first_key + warp_row,
                         first_query + index * C::kQueries + query);
        return C::kMasked ? a.by_key.scale_left() : a.by_key.scale;
      });
    }
    clear_missing_keys<C>(shared, warp_row, keys);
    link.await(index + 1);
    __syncthreads();
    copy_stage(index + 1);

    // The first link writes the sums and the last rounds them, so no pass clears or converts them.
    QueryGradient<T, C> part(tile, shared, ds_lane, dq_chunk);
    float* sums =
        a.dq_sums + ((first_tile + index) * C::kWarps + warp) * C::kDqRows * C::kDqColumns;
    if (link.last) {
      if (!link.first) part.with_sums(sums, [](float& x, float* sum) { x += __ldcg(sum); });
      const Rows dq = a.dq.from(batch, head, first_query + index * C::kQueries + dq_row, dq_chunk);
      dq.chunks >= part.N ? store_pairs<T, true>(dq, part.dq, a.scale)
                          : store_pairs<T>(dq, part.dq, a.scale);
    } else if (link.first) {
      part.with_sums(sums, [](float x, float* sum) { __stcg(sum, x); });
    } else {
      part.with_sums(sums, [](float x, float* sum) { atomicAdd(sum, x); });  // never contended
    }
  }
  wait_copies<0>();
  __syncthreads();
  link.publish(tiles);

  for_each_value(gradients.dk, [&](float& x, int, int, int) { x *= a.scale; });
  const int key = first_key + warp_row;
  if (a.splits > 1)
    return gradients.store_split(
        a.split_sums + (int64_t{link.chain} * a.k.length + key) * 2 * C::kDim, a.k.length - key);
  const uint32_t staging = shared + warp_row * Layout::kPitch;
  store_rows<T, Layout>(a.dk.from(batch, head, key), gradients.dk, staging);
  __syncwarp();
  store_rows<T, Layout>(a.dv.from(batch, head, key), gradients.dv, staging);
}

constexpr int kSplitThreads = 256;

struct SplitArgs {
  Args of;
  int dim;  // of the tile
};

// Adds the splits in order. A thread takes four values of one key's {dk, dv}.
template <class T>
__global__ void __launch_bounds__(kSplitThreads) attention_add_splits(const SplitArgs args) {
  const Args& a = args.of;
  const int count = a.k.length * args.dim / 2;
  uint32_t block = blockIdx.x;
  const int i = take_digit(block, ceil_div(count, kSplitThreads)) * kSplitThreads + threadIdx.x;
  if (i >= count) return;
  const float4* part =
      reinterpret_cast<const float4*>(a.split_sums) + int64_t{block} * a.splits * count + i;
  float4 sum = {};
#pragma unroll 4
  for (int split = 0; split < a.splits; ++split, part += count)
    sum = {sum.x + part->x, sum.y + part->y, sum.z + part->z, sum.w + part->w};
  const int head = take_digit(block, a.heads), key = i / (args.dim / 2),
            column = i % (args.dim / 2) * 4;
  const Rows to = column < args.dim ? a.dk.from(block, head, key) : a.dv.from(block, head, key);
  if (const int byte = column % args.dim * 2; byte < to.chunks * kVectorBytes)
    *reinterpret_cast<uint2*>(to.first + byte) = {round_pair<T>(sum.x, sum.y),
                                                  round_pair<T>(sum.z, sum.w)};
}

template <class Config, class C = Derived<Config>>
void launch(Launcher& on, const AttentionBackward& op, const float2* statistics) {
  const Attention& f = op.forward;
  const int64_t heads = f.q.shape[0] * f.q.shape[1];
  Args a{f.q,
         f.k,
         f.v,
         op.dout,
         op.dq,
         op.dk,
         op.dv,
         statistics,
         Scoring(f).transposed(),
         f.desc.scale,
         static_cast<int>(f.q.shape[1])};
  a.key_blocks = divide_up(f.keys(), C::kKeys);
  a.split_queries = a.key_blocks == 1 ? C::kSplitQueries : f.queries();
  a.splits = divide_up(f.queries(), a.split_queries);
  const int blocks = narrow(heads * a.splits * a.key_blocks, "the number of blocks");
  a.chains = heads * a.splits;
  if (a.key_blocks > 1) {
    a.dq_sums = on.reserve<float>(heads * round_up(f.queries(), C::kQueries) * C::kDim);
    a.counters = on.reserve<int>(1 + blocks);
    on.clear(View::dense(a.counters, DType::f32, {1 + blocks}));
  }
  if (a.splits > 1) a.split_sums = on.reserve<float>(a.chains * f.keys() * 2 * C::kDim);
  with_half(f.q.dtype, [&]<class T>(T) {
    on.launch(attention_backward<T, Config>, blocks, C::kThreads, a, C::kSharedBytes);
    if (a.splits > 1)
      on.launch(attention_add_splits<T>, heads * divide_up(f.keys() * C::kDim / 2, kSplitThreads),
                kSplitThreads, {a, C::kDim});
  });
}

}  // namespace

void attend_resident_backward(Launcher& on, const AttentionBackward& op, const float2* statistics) {
  const int64_t dim = widest_dim(op.forward);
  if (op.forward.mask || op.forward.desc.causal != 0)
    return (dim <= 64 ? launch<Masked64> : launch<Masked128>)(on, op, statistics);
  const bool has_few_keys = op.forward.keys() <= Derived<Backward64FewKeys>::kKeys;
  const auto chosen = dim <= 40   ? launch<Backward40>
                      : dim <= 64 ? (has_few_keys ? launch<Backward64FewKeys> : launch<Backward64>)
                      : dim <= 80 ? launch<Backward80>
                                  : launch<Backward128>;
  chosen(on, op, statistics);
}

}  // namespace ht::cuda

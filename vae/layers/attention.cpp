// Attention streams over its keys in runs of rows, which the shape alone fixes. A band of queries
// meets one run at a time, and carries its output and log-sum-exp from run to run in fp32.
// Backward streams likewise: dq over runs of keys, and dk and dv over runs of queries.
#include "kernels/attention/attention.hpp"

#include <cmath>

#include "vae/graph/task.hpp"
#include "vae/layers/layers.hpp"

namespace ht::vae {
namespace {

constexpr int64_t kRunPixels = 16384;  // a picture of 1024 x 1024, at a scale of 8
constexpr int64_t kLseChannels = 8;    // one is used; the rest keep pixels aligned

// Dense rows [1,rows,W,C] as one head, [1,1,rows*W,C].
View as_head(View rows) {
  rows.shape[2] *= rows.shape[1];
  rows.shape[1] = 1;
  return rows;
}

// An output, and beside it the log-sum-exp.
struct Carried {
  View out, lse;
  explicit Carried(const View& rows)
      : out(as_head(rows).sliced(3, 0, rows.shape[3] - kLseChannels)),
        lse(as_head(rows).sliced(3, out.shape[3], 1)) {}
};

Attention over(const View& q, const View& k, const View& v, const View& out, const View& lse) {
  return {.desc = {.scale = static_cast<float>(1 / std::sqrt(q.shape[3]))},
          .q = as_head(q),
          .k = as_head(k),
          .v = as_head(v),
          .out = out,
          .lse = lse.squeezed(3)};
}

// Inputs are q, k, v, and what the earlier runs left.
void attend(Task& task, const View& y) {
  const View q = task.read(0), k = task.read(1), v = task.read(2);
  const Carried now(y);
  const View out = task.scratch(q.dtype, now.out.dims());
  const View lse = task.scratch(DType::f32, now.lse.dims());
  task.launch(over(q, k, v, out, lse));
  const View earlier = task.read(3);
  if (!earlier) {
    task.clear(y);
    task.copy(out, now.out);
    return task.copy(lse, now.lse);
  }
  const Carried before(earlier);
  const View kept = task.scratch(DType::f32, lse.dims()),
             added = task.scratch(DType::f32, lse.dims());
  task.map(Formula::share, {before.lse, lse}, kept);
  task.map(Formula::share, {lse, before.lse}, added);
  task.map(Formula::mix, {kept, before.out, added, out}, now.out);
  task.map(Formula::log_sum, {before.lse, lse}, as_head(y).sliced(3, out.shape[3], kLseChannels));
}

// Inputs are dout, q, forward's last, k, v, and the sum over the earlier runs.
void differentiate(Task& task, const View& y, bool for_queries) {
  const View dout = task.read(0), q = task.read(1);
  const Carried last(task.read(2));
  const View k = task.read(3), v = task.read(4);
  const View out = task.scratch(q.dtype, last.out.dims());
  const View lse = task.scratch(DType::f32, last.lse.dims());
  task.copy(last.out, out);
  task.copy(last.lse, lse);
  const int64_t dim = q.shape[3];
  const View dq = task.scratch(q.dtype, out.dims());
  const View dkv = task.scratch(q.dtype, {1, 1, as_head(k).shape[2], 2 * dim});
  task.launch(AttentionBackward{over(q, k, v, out, lse), as_head(dout), dq, dkv.sliced(3, 0, dim),
                                dkv.sliced(3, dim, dim), for_queries, !for_queries});
  std::vector terms{for_queries ? dq : dkv};
  if (const View earlier = task.read(5)) terms.push_back(as_head(earlier));
  task.map(Formula::sum, std::move(terms), as_head(y));
}

// A node for each run. `streamed` are the inputs that are read by the run, and not by the band.
Value chain(Builder& b, const Extent& extent, std::vector<Value> inputs, Range streamed, Op op) {
  const Blocks runs = Blocks::balanced(extent.rows, divide_up(kRunPixels, extent.columns));
  const double each = op.multiply_adds;
  for (int64_t index = 0; index < runs.count(); ++index) {
    const Range run = runs[index];
    op.multiply_adds = each * static_cast<double>(run.count * extent.columns);
    op.reach = [=, count = std::ssize(inputs)](Band band, const Stream&) {
      std::vector<Need> needs;
      needs.reserve(count);
      for (int input = 0; input < count; ++input) {
        const bool by_run = input >= streamed.first && input < streamed.end();
        needs.push_back({input, {band.frame, by_run ? run : band.rows}});
      }
      return needs;
    };
    const Value so_far = b.add(Role::tiled, extent, inputs, op);
    if (index == 0) inputs.emplace_back();
    inputs.back() = so_far;
  }
  return inputs.back();
}

}  // namespace

Value attention(Builder& b, Value q, Value k, Value v) {
  const Extent in = b.extent(q), wide = in.with_dtype(DType::f32);
  const int64_t dim = in.channels;
  const auto products = [&](int count) { return static_cast<double>(count * dim); };
  const Value last = chain(b, wide.with_channels(dim + kLseChannels), {q, k, v}, {1, 2},
                           {.run = attend, .multiply_adds = products(2)});
  const Value y = b.add(Role::inlined, in, {last}, {[dim](Task& task, const View& out) {
                          task.copy(task.read(0).sliced(3, 0, dim), out);
                        }});
  const Op for_queries{.run = [](Task& task, const View& dq) { differentiate(task, dq, true); },
                       .multiply_adds = products(3)};
  const Op for_keys{.run = [](Task& task, const View& dkv) { differentiate(task, dkv, false); },
                    .multiply_adds = products(4)};
  b.on_backward(y, {}, [=, &b](Value dy) {
    const std::vector inputs{dy, q, last, k, v};
    if (b.wants_gradient(q))
      b.add_gradient(
          q, some_channels(b, chain(b, wide, inputs, {3, 2}, for_queries), {0, dim}, in.dtype));
    if (!b.wants_gradient(k) && !b.wants_gradient(v)) return;
    const Value dkv = chain(b, wide.with_channels(2 * dim), inputs, {0, 3}, for_keys);
    b.add_gradient(k, some_channels(b, dkv, {0, dim}, in.dtype));
    b.add_gradient(v, some_channels(b, dkv, {dim, dim}, in.dtype));
  });
  return y;
}

}  // namespace ht::vae

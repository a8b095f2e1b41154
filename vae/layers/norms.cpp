// GroupNorm, whose statistics are each row's, merged in row order; and RMSNorm, which is local.
#include "kernels/group_norm/group_norm.hpp"
#include "kernels/layer_norm/layer_norm.hpp"
#include "kernels/reduce/reduce.hpp"
#include "vae/graph/task.hpp"
#include "vae/layers/layers.hpp"

namespace ht::vae {
namespace {

// [1,rows,1,2n] as [1,rows,n,2].
View in_pairs(const View& view) { return view.split(3, view.shape[3] / 2).squeezed(2); }

View vector_of(const std::vector<View>& all, Weight weight) {
  return weight == kNoWeight ? View{} : all[weight];
}

struct Groups {
  ht_group_norm_desc desc;
  Weight weight, bias;

  GroupNorm on(const Task& task, const View& x, const View& stats) const {
    const auto& vectors = task.bindings().vectors;
    return {desc, x, vectors[weight], vectors[bias], in_pairs(stats).squeezed(0)};
  }
};

void add_group_norm_backward(Builder& b, const Groups& groups, Value x, Value stats, Value dy) {
  const Extent in = b.extent(x);
  const Extent by_row{in.frames, in.rows, 1, 2 * in.channels, DType::f32};
  const auto sum_rows = [=](Task& task, const View& y) {
    // Each row passes for a sample, since the kernel keeps the samples' sums apart.
    const View gradient = task.read(0).transposed(0, 1), input = task.read(1).transposed(0, 1);
    GroupNorm norm = groups.on(task, input, task.read(2));
    norm.stats = norm.stats.sliced(0, 0, input.shape[0], 0);
    task.launch(GroupNormBackward{
        .norm = norm, .dy = gradient, .sums = in_pairs(y).squeezed(0), .whole_height = 1});
  };
  const Value sums = b.add(Role::tiled, by_row, {dy, x, stats}, {sum_rows});

  const std::array weights{groups.bias, groups.weight};
  const std::array trains{b.trains(groups.bias), b.trains(groups.weight)};
  if (trains[0] || trains[1])
    b.add(Role::effect, by_row, {sums}, {[=](Task& task, const View&) {
            const View total = task.scratch(DType::f32, {by_row.channels});
            task.launch(ChannelSums{task.read(0), {}, total});
            for (int which = 0; which < 2; ++which)
              if (trains[which])
                task.add_to(task.bindings().gradients[weights[which]],
                            total.sliced(0, which, in.channels, 2));
          }});

  if (!b.wants_gradient(x)) return;
  const auto input_gradient = [=](Task& task, const View& dx) {
    const View gradient = task.read(0), input = task.read(1);
    task.launch(GroupNormBackward{.norm = groups.on(task, input, task.read(2)),
                                  .dy = gradient,
                                  .dx_residual = task.read(4),
                                  .dx = dx,
                                  .whole_sums = in_pairs(task.read(3)).squeezed(0),
                                  .whole_height = in.rows});
  };
  const Value total = total_of_rows(b, sums), so_far = b.take_gradient(x);
  b.add_gradient(x, b.add(Role::tiled, in, {dy, x, stats, total, so_far}, {input_gradient}));
}

struct Rms {
  float eps;
  Weight weight, bias;

  // A row is the kernel's sample.
  LayerNorm on(const Task& task, const View& x, const View& y) const {
    return {.desc = {.rms = 1, .eps = eps},
            .x = x.squeezed(0),
            .weight = task.bindings().vectors[weight],
            .bias = vector_of(task.bindings().vectors, bias),
            .y = y.squeezed(0)};
  }

  // The statistics are cheaper to work out again than to keep.
  LayerNormBackward backward(Task& task) const {
    const View dy = task.read(0), x = task.read(1);
    LayerNorm norm = on(task, x, task.scratch(x.dtype, x.dims()));
    norm.stats = task.scratch(DType::f32, {x.shape[1], x.shape[2], 2});
    task.launch(norm);
    norm.y = {};
    return {.norm = norm, .dy = dy.squeezed(0)};
  }
};

void add_rms_norm_backward(Builder& b, const Rms& rms, Value x, Value dy) {
  const Extent in = b.extent(x);
  const bool trains_weight = b.trains(rms.weight), trains_bias = b.trains(rms.bias);
  if (trains_weight || trains_bias)
    b.add(Role::effect, in, {dy, x}, {[=](Task& task, const View&) {
            LayerNormBackward op = rms.backward(task);
            op.dweight = task.scratch(DType::f32, {in.channels});
            op.dbias = task.scratch(DType::f32, {in.channels});
            task.launch(op);
            if (trains_weight) task.add_to(task.bindings().gradients[rms.weight], op.dweight);
            if (trains_bias) task.add_to(task.bindings().gradients[rms.bias], op.dbias);
          }});
  if (!b.wants_gradient(x)) return;
  const Value so_far = b.take_gradient(x);
  b.add_gradient(x, b.add(Role::tiled, in, {dy, x, so_far}, {[=](Task& task, const View& dx) {
                            LayerNormBackward op = rms.backward(task);
                            op.dsum = task.read(2).squeezed(0);
                            op.dx = dx.squeezed(0);
                            task.launch(op);
                          }}));
}

}  // namespace

std::function<std::vector<Need>(Band, const Stream&)> reach_all_rows(const Extent& input) {
  return [rows = input.rows](Band band, const Stream&) {
    return std::vector<Need>{{0, {band.frame, {0, rows}}}};
  };
}

Value total_of_rows(Builder& b, Value rows) {
  const Extent in = b.extent(rows);
  return b.add(Role::pooled, {in.frames, 1, 1, in.channels, DType::f32}, {rows},
               {[](Task& task, const View& y) {
                  task.launch(ChannelSums{task.read(0), {}, y.squeezed(0).squeezed(0).squeezed(0)});
                },
                reach_all_rows(in)});
}

Value group_norm(Builder& b, Value x, const std::string& name, int64_t count, float eps,
                 ht_activation activation) {
  const Extent in = b.extent(x);
  const Groups groups{{.groups = static_cast<int32_t>(count), .eps = eps, .activation = activation},
                      b.vector(name + ".weight", {in.channels}),
                      b.vector(name + ".bias", {in.channels})};
  const Value rows = b.add(Role::tiled, {in.frames, in.rows, 1, 2 * count, DType::f32}, {x},
                           {[](Task& task, const View& y) {
                             task.launch(GroupNormRowStats{task.read(0), in_pairs(y)});
                           }});
  const auto merge = [=](Task& task, const View& y) {
    task.launch(GroupNormMerge{in_pairs(task.read(0)), in_pairs(y).squeezed(0),
                               in.columns * in.channels / count, eps});
  };
  const Value stats = b.add(Role::pooled, {in.frames, 1, 1, 2 * count, DType::f32}, {rows},
                            {merge, reach_all_rows(in)});
  const Value y =
      b.add(Role::inlined, in, {x, stats}, {[=](Task& task, const View& out) {
              const View input = task.read(0, out);
              task.launch(GroupNormForward{groups.on(task, input, task.read(1)), out, true});
            }});
  b.on_backward(y, {groups.weight, groups.bias},
                [=, &b](Value dy) { add_group_norm_backward(b, groups, x, stats, dy); });
  return y;
}

Value rms_norm(Builder& b, Value x, Weight weight, Weight bias, float eps) {
  const Rms rms{eps, weight, bias};
  const Value y =
      b.add(Role::inlined, b.extent(x), {x},
            {[=](Task& task, const View& out) { task.launch(rms.on(task, task.read(0), out)); }});
  b.on_backward(y, {weight, bias}, [=, &b](Value dy) { add_rms_norm_backward(b, rms, x, dy); });
  return y;
}

}  // namespace ht::vae

// A convolution and its gradients. Each band gathers the rows that it needs, so no gradient is ever
// scattered into a neighbour's.
#include "kernels/conv/prologue.hpp"
#include "vae/graph/task.hpp"
#include "vae/layers/layers.hpp"

namespace ht::vae {
namespace {

struct Filters {
  ht_conv2d_desc desc;
  Extent in, out;
  View shape;  // [K,R,S,C/groups], with no data
  Range own;   // of the weight's filters
  Weight weight, bias;
  int64_t history;  // the earlier frames that lie beside each one

  // Without the frames from before the first, which are zero.
  View past_the_start(const View& view, int64_t frame) const {
    const int64_t skipped = std::max<int64_t>(history - frame, 0) * in.channels / (history + 1);
    return view.sliced(3, skipped, view.shape[3] - skipped);
  }

  ht_conv2d_desc desc_for(Range y_rows, int64_t x_first_row = 0) const {
    ht_conv2d_desc band = desc;
    band.x_first_row = x_first_row;
    band.y_first_row = y_rows.first;
    return band;
  }

  Band input_for(Band band, const Stream& stream) const {
    return {band.frame, needed_rows(desc_for(band.rows), shape, band.rows.count, stream)};
  }

  // The output rows that see some of these input rows.
  Range seeing(Range rows) const {
    const int64_t lowest = rows.first + desc.pad_top - (shape.shape[1] - 1);
    const int64_t first = divide_up(std::max<int64_t>(lowest, 0), desc.stride_h);
    return {first, std::min(out.rows, (rows.end() - 1 + desc.pad_top) / desc.stride_h + 1) - first};
  }

  // One of the caller's tensors, as [K,R,S,D,C].
  View stacked(View given) const {
    while (given.rank < 5) given = given.widened(2);
    return given.sliced(0, own.first, own.count).permuted({0, 3, 4, 2, 1});
  }

  // Laying them out for each band costs little, and spares a second copy of the whole model.
  View laid_out(Task& task) const {
    const View from = stacked(task.bindings().weights[weight]);
    const View to = task.scratch(in.dtype, from.dims());
    // The CPU's kernels pack any layout. A rehearsal has PyTorch's, which takes the most workspace.
    if (!task.stream().is_gpu() && from.shape[3] == 1 && from.dtype == in.dtype)
      return from.squeezed(3);
    if (from.is_dense() && from.dtype == in.dtype &&
        reinterpret_cast<uintptr_t>(from.data) % kAlignment == 0)
      return View::dense(from.data, from.dtype, shape.dims());
    task.copy(from, to);
    return View::dense(to.data, to.dtype, shape.dims());
  }

  View own_part(const std::vector<View>& vectors) const {
    return bias == kNoWeight ? View{} : vectors[bias].sliced(0, own.first, own.count);
  }

  Op costed(Op op, const Extent& of) const {
    op.weights = shape.elements();
    op.multiply_adds = static_cast<double>(op.weights) *
                       static_cast<double>(out.rows * out.columns) /
                       static_cast<double>(of.rows * of.columns);
    op.suits_winograd = shape.shape[1] == 3 && desc.stride_h == 1 && desc.groups == 1;
    return op;
  }
};

Op forward(const Filters& f, bool has_residual) {
  const auto run = [f](Task& task, const View& y) {
    const ht_conv2d_desc desc = f.desc_for(task.band().rows, task.needs()[0].band.rows.first);
    const View x = task.read(0), residual = task.read(1, y);
    const int64_t frame = task.band().frame;
    Correlation op = check_layer(desc, f.past_the_start(x, frame),
                                 f.past_the_start(f.laid_out(task), frame), y, task.stream());
    op.bias = f.own_part(task.bindings().vectors);
    op.residual = residual;
    task.launch(op);
  };
  return f.costed({run,
                   [=](Band band, const Stream& stream) {
                     std::vector<Need> needs{{0, f.input_for(band, stream)}};
                     if (has_residual) needs.push_back({1, band});
                     return needs;
                   }},
                  f.out);
}

// Its last input is the image that the first was enlarged from. A GPU reads that instead, with a
// folded kernel that takes 4 products an output; on a CPU, Winograd takes fewer.
Op enlarging(const Filters& f, bool has_residual) {
  Op op = forward(f, has_residual);
  op.run = [f, plain = op.run](Task& task, const View& y) {
    if (!task.stream().is_gpu()) return plain(task, y);
    const View x = task.read(0), residual = task.read(1, y);
    const Correlation layer{.w = f.laid_out(task).widened(0),
                            .y = y,
                            .bias = f.own_part(task.bindings().vectors),
                            .residual = residual};
    const int64_t offset = task.band().rows.first - 2 * task.needs()[0].band.rows.first;
    task.queue(plan_folded(x, layer, offset, task.stream()));
  };
  op.reach = [has_residual, plain = op.reach](Band band, const Stream& stream) {
    std::vector<Need> needs = plain(band, stream);
    if (!stream.is_gpu()) return needs;
    const Range large = needs[0].band.rows;
    const int64_t first = large.first / 2;
    needs[0] = {has_residual ? 2 : 1, {band.frame, {first, divide_up(large.end(), 2) - first}}};
    return needs;
  };
  return op;
}

Op input_gradient(const Filters& f, bool adds) {
  const auto run = [f](Task& task, const View& dx) {
    const View dy = task.read(0), so_far = task.read(1, dx);
    Correlation op = check_layer(f.desc, band_view(nullptr, f.in, f.in.rows), f.laid_out(task),
                                 band_view(nullptr, f.out, f.out.rows), task.stream());
    op.y = dy;
    op.pad_top += task.band().rows.first - task.needs()[0].band.rows.first * op.stride_h;
    task.queue(plan_input_gradient(op, dx, so_far, task.stream()));
  };
  return f.costed({run,
                   [=](Band band, const Stream&) {
                     std::vector<Need> needs{{0, {band.frame, f.seeing(band.rows)}}};
                     if (adds) needs.push_back({1, band});
                     return needs;
                   }},
                  f.in);
}

Op weight_gradient(const Filters& f) {
  const auto run = [f](Task& task, const View&) {
    const ht_conv2d_desc desc = f.desc_for(task.band().rows, task.needs()[1].band.rows.first);
    const View dy = task.read(0), x = task.read(1);
    const View dw = task.scratch(DType::f32, f.shape.dims());
    task.queue(plan_gradients(check_layer(desc, x, f.shape, dy, task.stream()), {.dw = dw},
                              task.stream()));
    const View total = f.stacked(task.bindings().gradients[f.weight]);
    task.add_to(total, View::dense(dw.data, dw.dtype, total.dims()));
  };
  return f.costed({run,
                   [f](Band band, const Stream& stream) {
                     return std::vector<Need>{{0, band}, {1, f.input_for(band, stream)}};
                   }},
                  f.out);
}

Op bias_gradient(const Filters& f) {
  return {[f](Task& task, const View&) {
    const View sums = task.scratch(DType::f32, {f.own.count});
    task.queue(plan_gradients({.y = task.read(0)}, {.dbias = sums}, task.stream()));
    task.add_to(f.own_part(task.bindings().gradients), sums);
  }};
}

Filters declare(Builder& b, const Extent& in, const Conv& layer) {
  const int after = layer.side / 2, before = layer.pads_only_the_end ? 0 : after;
  const int64_t inputs = in.channels / layer.groups, all = layer.filters * layer.parts;
  std::vector<int64_t> shape{all, inputs / layer.frames};
  if (layer.weight_rank == 5) shape.push_back(layer.frames);
  shape.resize(layer.weight_rank, layer.side);
  return {.desc = {.stride_h = layer.stride,
                   .stride_w = layer.stride,
                   .pad_top = before,
                   .pad_bottom = after,
                   .pad_left = before,
                   .pad_right = after,
                   .groups = static_cast<int32_t>(layer.groups),
                   .whole_height = in.rows},
          .in = in,
          .out = {in.frames, in.rows / layer.stride, in.columns / layer.stride, layer.filters,
                  in.dtype},
          .shape = View::dense(nullptr, in.dtype, {layer.filters, layer.side, layer.side, inputs}),
          .own = {layer.part * layer.filters, layer.filters},
          .weight = b.matrix(layer.name + ".weight", shape),
          .bias = layer.has_bias ? b.vector(layer.name + ".bias", {all}) : kNoWeight,
          .history = layer.is_causal ? layer.frames - 1 : 0};
}

}  // namespace

Value conv(Builder& b, Value given, const Conv& layer) {
  const Value x = layer.enlarges ? enlarge(b, given, kNearest) : given;
  const Filters f = declare(b, b.extent(x), layer);
  const Value residual = layer.residual;
  const Value y = b.add(Role::tiled, f.out, {x, residual, layer.enlarges ? given : kNoValue},
                        (layer.enlarges ? enlarging : forward)(f, residual != kNoValue));
  b.on_backward(y, {f.weight, f.bias}, [=, &b](Value dy) {
    if (b.trains(f.bias)) b.add(Role::effect, f.out, {dy}, bias_gradient(f));
    if (b.trains(f.weight)) b.add(Role::effect, f.out, {dy, x}, weight_gradient(f));
    b.add_gradient(residual, dy);
    if (!b.wants_gradient(x)) return;
    const Value so_far = b.take_gradient(x);
    b.add_gradient(x,
                   b.add(Role::tiled, f.in, {dy, so_far}, input_gradient(f, so_far != kNoValue)));
  });
  return y;
}

}  // namespace ht::vae

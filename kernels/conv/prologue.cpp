// Nearest upsampling and a 3x3 kernel equal a transposed convolution of stride 2 with a 4x4 kernel,
// which takes 4 products an output in place of 9. Winograd takes fewer still, so where that is the
// engine, the input is upsampled into the workspace instead.
#include "kernels/conv/prologue.hpp"

#include "kernels/composition.hpp"
#include "runtime/error.hpp"
#include "runtime/operands.hpp"

namespace ht {
namespace {

constexpr int kTapRows = 2, kTapColumns = 3;  // of weights by group

// For a small image and many channels, making the folded kernel costs more than it saves.
bool folds(const ht_conv2d_desc& desc, const Correlation& layer) {
  const bool pays =
      layer.inputs() * layer.outputs() <= int64_t{512} * 512 || layer.y.shape[1] >= 32;
  return desc.upsample != 0 && layer.engine == ConvEngine::direct && pays;
}

View flipped(const View& w) {
  const int64_t side = w.shape[kTapRows];
  return w.sliced(kTapRows, side - 1, side, -1).sliced(kTapColumns, side - 1, side, -1);
}

// The four windows of `side` taps, of weights that have one more.
std::vector<View> windows(const View& w, int64_t side) {
  std::vector<View> all;
  all.reserve(4);
  for (int i = 0; i < 4; ++i)
    all.push_back(w.sliced(kTapRows, i / 2, side).sliced(kTapColumns, i % 2, side));
  return all;
}

View square_taps(Composition& plan, DType dtype, const Correlation& layer, int64_t side) {
  return plan.scratch(dtype, {1, layer.outputs(), side, side, layer.inputs()});
}

// The convolution of stride 2, from the layer's y to x, whose transpose the layer is.
Correlation transposed(const Correlation& layer, const View& x, const View& four_by_four) {
  return {.x = layer.y,
          .w = four_by_four.transposed(1, 4),
          .y = x,
          .stride_h = 2,
          .stride_w = 2,
          .pad_top = 1,
          .pad_left = 1,
          .allows_vendor = layer.allows_vendor};
}

Correlation folded(Composition& plan, const Correlation& layer, const View& x) {
  const View padded = square_taps(plan, layer.w.dtype, layer, 5);
  const View sums = square_taps(plan, layer.w.dtype, layer, 4);
  plan.clear(padded);
  plan.copy(flipped(layer.w), padded.sliced(kTapRows, 1, 3).sliced(kTapColumns, 1, 3));
  plan.map(Formula::sum, windows(padded, 4), sums);
  return transposed(layer, x, sums);
}

void add_folded_gradients(Composition& plan, const View& x, const Correlation& layer,
                          const ConvGradients& wanted) {
  plan.then(plan_gradients(layer, {.dbias = wanted.dbias, .dsample_bias = wanted.dsample_bias},
                           plan.stream()));
  if (wanted.dw) {
    // By forward's four phases, so that the sums lie as dw does. Each phase flips its taps.
    const View sums = square_taps(plan, DType::f32, layer, 4);
    for (const Correlation& phase : InputGradient{transposed(layer, x, flipped(sums))}.phases())
      plan.then(plan_on(plan.stream(), WeightGradient{phase}));
    plan.map(Formula::sum, windows(sums, 3), wanted.dw.widened(0));
  }
  if (!wanted.dx || wanted.dx.elements() == 0) return;
  Correlation op = folded(plan, layer, wanted.dx);
  op.residual = wanted.dx_residual;
  plan.then(plan_on(plan.stream(), op));
}

View prepared(Composition& plan, const ht_conv2d_desc& desc, const View& x, const View& shape) {
  const View input = plan.scratch(x.dtype, shape.dims());
  plan.then(plan_on(plan.stream(), desc.upsample != 0 ? upsampling(x, input)
                                                      : Elementwise{Formula::silu, {x}, input}));
  return input;
}

}  // namespace

View shape_after_prologue(const ht_conv2d_desc& desc, const View& x, const View& w) {
  if (desc.upsample == 0) return x;
  require_rank(x, 4, "[N,H,W,C]");
  require_rank(w, 4, "[K,R,S,C]");
  const std::array ones{desc.stride_h,   desc.stride_w, desc.groups,   desc.pad_top,
                        desc.pad_bottom, desc.pad_left, desc.pad_right};
  if (w.shape[1] != 3 || w.shape[2] != 3 || std::ranges::count(ones, 1) != std::ssize(ones) ||
      desc.whole_height != 0 || desc.input_activation != HT_ACTIVATION_NONE)
    fail(HT_UNSUPPORTED, "upsample is set and weight is ", w.dims(),
         ", but it needs a 3x3 kernel, strides, pads and groups ",
         "of 1, no band and no input_activation; call ht_upsample2x_forward first instead");
  View large = x;
  large.name = "the upsampled x";
  large.shape[1] *= 2;
  large.shape[2] *= 2;
  return large;
}

Plan plan_folded(const View& x, const Correlation& layer, int64_t offset, const Stream& stream) {
  return Composition::plan(stream, [=](Composition& plan) {
    Correlation op = folded(plan, layer, x);
    op.pad_top += offset;
    op.bias = layer.bias;
    op.sample_bias = layer.sample_bias;
    plan.then(plan_input_gradient(op, layer.y, layer.residual, plan.stream()));
  });
}

Plan plan_with_prologue(const ht_conv2d_desc& desc, const View& x, const Correlation& layer,
                        const Stream& stream) {
  if (folds(desc, layer)) return plan_folded(x, layer, 0, stream);
  return Composition::plan(stream, [=](Composition& plan) {
    Correlation op = layer;
    op.x = prepared(plan, desc, x, layer.x);
    plan.then(plan_on(plan.stream(), op));
  });
}

Plan plan_gradients_with_prologue(const ht_conv2d_desc& desc, const View& x,
                                  const Correlation& layer, const ConvGradients& wanted,
                                  const Stream& stream) {
  return Composition::plan(stream, [=](Composition& plan) {
    if (folds(desc, layer)) return add_folded_gradients(plan, x, layer, wanted);
    Correlation op = layer;
    op.x = wanted.dw ? prepared(plan, desc, x, layer.x) : plan.scratch(x.dtype, layer.x.dims());
    // The weight gradient comes first, so the input's may take the input's place.
    plan.then(plan_gradients(
        op, {wanted.dx ? op.x : View{}, {}, wanted.dw, wanted.dbias, wanted.dsample_bias},
        plan.stream()));
    if (!wanted.dx) return;
    const View dx = wanted.dx_residual ? plan.scratch(DType::f32, x.dims()) : wanted.dx;
    plan.then(plan_on(plan.stream(), desc.upsample != 0
                                         ? upsampling_backward(op.x, dx)
                                         : Elementwise{Formula::silu_backward, {x, op.x}, dx}));
    if (wanted.dx_residual) plan.map(Formula::sum, {dx, wanted.dx_residual}, wanted.dx);
  });
}

}  // namespace ht

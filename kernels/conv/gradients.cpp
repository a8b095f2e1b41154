// States a layer's gradients as sums and correlations.
#include "kernels/conv/layer.hpp"
#include "kernels/dispatch.hpp"
#include "kernels/reduce/reduce.hpp"

namespace ht {

Plan plan_input_gradient(const Correlation& forward, const View& dx, const View& residual,
                         const Stream& stream) {
  InputGradient op{forward};
  op.x = dx;
  op.residual = residual;
  return plan_on(stream, op);
}

Plan plan_gradients(const Correlation& layer, const ConvGradients& wanted, const Stream& stream) {
  Plan plan;
  if (wanted.dbias || wanted.dsample_bias)
    plan.then(plan_on(stream, ChannelSums{layer.y, wanted.dsample_bias, wanted.dbias}));
  if (wanted.dw) {
    WeightGradient op{layer};
    op.w = wanted.dw.split(0, op.groups());
    plan.then(plan_on(stream, op));
  }
  if (wanted.dx && wanted.dx.elements() > 0)
    plan.then(plan_input_gradient(layer, wanted.dx, wanted.dx_residual, stream));
  return plan;
}

}  // namespace ht

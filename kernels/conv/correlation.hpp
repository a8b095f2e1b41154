// The problem that every convolution pass comes down to, and the CPU's engines for it.
#pragma once

#include "runtime/cpu.hpp"
#include "runtime/plan.hpp"
#include "runtime/view.hpp"

namespace ht {

enum class ConvEngine { direct, depthwise, winograd };

// y[n,p,q,(g,k)] = sum over r,s,c of
//     x[n, p*stride_h + r - pad_top, q*stride_w + s - pad_left, (g,c)] * w[g,k,r,s,c]
//
// y's shape says how far p and q go, and the pads may be negative.
struct Correlation {
  ConvEngine engine = ConvEngine::direct;
  View x, w, y;
  View bias, sample_bias, residual;
  int64_t stride_h = 1, stride_w = 1;
  int64_t pad_top = 0, pad_left = 0;
  int64_t first_row = 0;  // of y, in the whole output
  bool allows_vendor = false;

  int64_t groups() const { return w.shape[0]; }
  int64_t outputs() const { return w.shape[1]; }  // a group
  int64_t taps_h() const { return w.shape[2]; }
  int64_t taps_w() const { return w.shape[3]; }
  int64_t inputs() const { return w.shape[4]; }  // a group
  double multiply_adds() const {
    return static_cast<double>(y.elements()) * static_cast<double>(taps_h() * taps_w() * inputs());
  }
};

// Here y is given, and w is the result.
struct WeightGradient : Correlation {};

// Here y is given, and x is the result, to which the biases and the residual are added.
struct InputGradient : Correlation {
  // The correlations of stride 1 that make it up.
  std::vector<Correlation> phases() const;
};

// Only for Hopper. The batch is one video's frames, and w's first dimension counts frame taps:
// y[n] = sum over d of the correlation of x[n + d - pad_front] with w[d].
struct FrameCorrelation : Correlation {
  int64_t pad_front = 0;
};
// With fewer channels or filters, most of a Hopper tile's work would be on zeros.
constexpr int64_t kFewestHopperChannels = 48;

Plan plan_direct(const Correlation& op, Cpu cpu);
Plan plan_direct_weight_gradient(const Correlation& op, Cpu cpu);

// One input and one output a group.
Plan plan_depthwise(const Correlation& op, Cpu cpu);
Plan plan_depthwise_weight_gradient(const Correlation& op, Cpu cpu);

// 3x3, stride 1, one group. A tile's rows are computed together, from each other's inputs.
constexpr int kWinogradTile = 4;
Plan plan_winograd(const Correlation& op, Cpu cpu);
Plan plan_winograd_weight_gradient(const Correlation& op, Cpu cpu);

inline Plan plan_on_cpu(const Correlation& op, Cpu cpu) {
  constexpr std::array kByEngine{plan_direct, plan_depthwise, plan_winograd};
  return kByEngine[static_cast<int>(op.engine)](op, cpu);
}

inline Plan plan_on_cpu(const InputGradient& op, Cpu cpu) {
  Plan plan;
  for (const Correlation& phase : op.phases()) plan.then(plan_on_cpu(phase, cpu));
  return plan;
}

inline Plan plan_on_cpu(const WeightGradient& op, Cpu cpu) {
  constexpr std::array kByEngine{plan_direct_weight_gradient, plan_depthwise_weight_gradient,
                                 plan_winograd_weight_gradient};
  return kByEngine[static_cast<int>(op.engine)](op, cpu);
}

}  // namespace ht

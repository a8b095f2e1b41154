// The problem that every convolution pass comes down to, and the CPU's engines for it.
#pragma once

#include "runtime/cpu.hpp"
#include "runtime/plan.hpp"
#include "runtime/view.hpp"

namespace ht {

// y[n,p,q,(g,k)] = sum over r,s,c of
//     x[n, p*stride_h + r - pad_top, q*stride_w + s - pad_left, (g,c)] * w[g,k,r,s,c]
//
// y's shape says how far p and q go, and the pads may be negative. For a weight gradient, y is
// given and w is the result.
struct Correlation {
  View x, w, y;
  View bias, sample_bias, residual;
  int64_t stride_h = 1, stride_w = 1;
  int64_t pad_top = 0, pad_left = 0;
  int64_t first_row = 0;  // of y, in the whole output

  int64_t groups() const { return w.shape[0]; }
  int64_t outputs() const { return w.shape[1]; }  // a group
  int64_t taps_h() const { return w.shape[2]; }
  int64_t taps_w() const { return w.shape[3]; }
  int64_t inputs() const { return w.shape[4]; }  // a group
};

struct ConvEngine {
  Plan (*correlate)(const Correlation&, Cpu);
  Plan (*weight_gradient)(const Correlation&, Cpu);
  int64_t tile_rows;  // output rows that are computed together, from each other's inputs
};

Plan plan_direct(const Correlation& op, Cpu cpu);
Plan plan_direct_weight_gradient(const Correlation& op, Cpu cpu);

// One input and one output a group.
Plan plan_depthwise(const Correlation& op, Cpu cpu);
Plan plan_depthwise_weight_gradient(const Correlation& op, Cpu cpu);

// 3x3, stride 1, one group.
constexpr int kWinogradTile = 4;
Plan plan_winograd(const Correlation& op, Cpu cpu);
Plan plan_winograd_weight_gradient(const Correlation& op, Cpu cpu);

}  // namespace ht

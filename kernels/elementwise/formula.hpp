#pragma once

namespace ht {

// sum adds any number of inputs, from the first to the last. A GLU takes x and the gate.
// Its backward takes dy too and gives dx; its fourth "input" is where dgate is written.
// log_sum is log(exp(a) + exp(b)), and share is exp(a) over that sum: they merge two softmaxes.
enum class Formula {
  copy,
  fill,
  sum,
  mix,
  scaled,
  log_sum,
  share,
  clamp,
  clamp_backward,
  silu,
  silu_backward,
  swiglu,
  geglu,
  swiglu_backward,
  geglu_backward
};

}  // namespace ht

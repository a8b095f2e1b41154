#pragma once

namespace ht {

// sum and max fold any number of inputs, from the first to the last. A GLU takes x and the gate.
// Its backward takes dy too and gives dx; its fourth "input" is where dgate is written.
enum class Formula {
  copy,
  fill,
  sum,
  max,
  mix,
  clamp,
  silu,
  silu_backward,
  swiglu,
  geglu,
  swiglu_backward,
  geglu_backward
};

}  // namespace ht

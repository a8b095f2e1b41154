#pragma once

#include "tests/support/array.hpp"

namespace ht::test {

struct GroupNormInputs {
  ht_group_norm_desc desc;
  Array x, dy;
  Array weight, bias, dx_residual;  // may be absent
};

// y, mean, rstd, dx, dweight, dbias and sums.
Results reference_group_norm(const GroupNormInputs& in);

}  // namespace ht::test

#pragma once

namespace ht {

// sum and max fold any number of inputs, from the first to the last.
enum class Formula { copy, fill, sum, max, mix, clamp, silu, silu_backward };

}  // namespace ht

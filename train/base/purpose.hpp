#pragma once

#include <cstdint>

namespace train {

// What a random draw is for. Each purpose has a generator stream of its own, so a new one must go
// at the end, or every seed would change its meaning.
enum class Purpose : uint32_t {
  weights,
  order,
  timestep,
  dropout,
  noise,
  sampling,
  framing,
  posterior
};

}  // namespace train

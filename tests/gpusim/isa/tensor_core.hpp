// The arithmetic of mma and wgmma: a 16 by 8 tile of fp32 sums, plus one step of products.
#pragma once

#include "tests/gpusim/isa/decoder.hpp"

namespace gpusim {

constexpr int kMaxDepth = 16;

struct TileA {
  float at[16][kMaxDepth];  // row, k
};
struct TileB {
  alignas(32) float at[kMaxDepth][8];  // k, column
};

// Lane l holds row l / 4 in registers 0 and 1, and the row 8 below in 2 and 3, at columns
// 2 * (l % 4) and the next.
struct Sums {
  std::array<const uint32_t*, 4> from;  // null for zeros
  std::array<uint32_t*, 4> to;
};

void multiply_add(const TileA& a, const TileB& b, Format format, int depth, const Sums& sums);

inline void require_all_lanes(Mask lanes) {
  if (lanes != kAllLanes)
    fault(-1, "divergent barrier: a matrix instruction needs a whole warp, and has lanes ",
          Hex{lanes});
}

// Operands come in chunks of 16 bytes.
constexpr int chunk_elements(Format format) { return 128 / format.bits(); }
void unpack(Format format, const void* chunk, float* to);

// From registers that hold, in turn, rows l / 4 and 8 below; each pair four words further along k.
TileA a_from_registers(const Warp& warp, const std::vector<Value>& registers, Format format);

}  // namespace gpusim

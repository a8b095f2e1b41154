// What the simulator keeps in a CUtensorMap, and the bytes that a box of one covers.
#pragma once

#include <array>
#include <vector>

#include "tests/gpusim/isa/decoder.hpp"

namespace gpusim {

// Dimension 0 is the innermost.
struct TensorMap {
  static constexpr uint32_t kMagic = 0x746d6170;

  uint64_t address;
  uint64_t unused;  // CUTLASS clears a bit of the second word
  std::array<uint64_t, 4> pitches;
  std::array<uint32_t, 5> last;  // each size, less one
  uint32_t magic;
  std::array<uint16_t, 5> box;  // for im2col, the channels and then the pixels
  std::array<int16_t, 3> lower, upper;
  std::array<uint8_t, 5> steps;
  uint8_t rank, swizzle_bytes;
  bool im2col, fills_nan;
  Type element;
};
static_assert(sizeof(TensorMap) <= 128);

// 16 bytes of a box, of which the first `inside` lie in the tensor.
struct BoxChunk {
  uint64_t shared, global;
  uint32_t inside;
  bool operator==(const BoxChunk&) const = default;
};

using Coordinates = std::array<int64_t, 5>;

std::vector<BoxChunk> tiled_chunks(const TensorMap& map, Coordinates corner, uint64_t shared);
// `tap` is added to each pixel, from dimension 1 on.
std::vector<BoxChunk> im2col_chunks(const TensorMap& map, Coordinates start, Coordinates tap,
                                    uint64_t shared);

// TMA and wgmma both swizzle the finished address. A width of 0 or 16 does nothing.
inline uint64_t swizzle(uint64_t address, uint32_t width, uint32_t base_offset = 0) {
  return width == 0 ? address : address ^ (((address >> 7) - base_offset) & (width / 16 - 1)) << 4;
}

}  // namespace gpusim

#include "tests/gpusim/isa/tensor_map.hpp"

#include <algorithm>

namespace gpusim {
namespace {

// Adds the innermost row that starts at `at`, and moves `shared` on to the next.
void add_row(const TensorMap& map, const Coordinates& at, uint64_t& shared,
             std::vector<BoxChunk>& chunks) {
  const int64_t size = map.element.bytes(), row_bytes = map.box[0] * size;
  bool row_inside = true;
  uint64_t row = map.address;
  for (int d = 1; d < map.rank; ++d) {
    row_inside = row_inside && at[d] >= 0 && at[d] <= map.last[d];
    row += at[d] * map.pitches[d - 1];
  }
  for (int64_t byte = 0; byte < row_bytes; byte += 16) {
    const int64_t start = at[0] * size + byte, left = (map.last[0] + int64_t{1}) * size - start;
    const int64_t inside = row_inside && start >= 0 ? std::clamp<int64_t>(left, 0, 16) : 0;
    chunks.push_back(
        {swizzle(shared + byte, map.swizzle_bytes), row + start, static_cast<uint32_t>(inside)});
  }
  shared += std::max<int64_t>(row_bytes, map.swizzle_bytes);
}

}  // namespace

std::vector<BoxChunk> tiled_chunks(const TensorMap& map, Coordinates corner, uint64_t shared) {
  std::vector<BoxChunk> chunks;
  for (Coordinates at = corner;;) {
    add_row(map, at, shared, chunks);
    int d = 1;
    for (; d < map.rank && (at[d] += map.steps[d]) >= corner[d] + map.box[d]; ++d)
      at[d] = corner[d];
    if (d >= map.rank) return chunks;
  }
}

std::vector<BoxChunk> im2col_chunks(const TensorMap& map, Coordinates start, Coordinates tap,
                                    uint64_t shared) {
  std::vector<BoxChunk> chunks;
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    Coordinates at = start;
    for (int d = 1; d < map.rank - 1; ++d) at[d] += tap[d - 1];
    add_row(map, at, shared, chunks);
    // The walk runs between the corners, W first, and on into the next image.
    for (int d = 1;; ++d) {
      start[d] += map.steps[d];
      if (d == map.rank - 1 || start[d] <= int64_t{map.last[d]} + map.upper[d - 1]) break;
      start[d] = map.lower[d - 1];
    }
  }
  return chunks;
}

}  // namespace gpusim

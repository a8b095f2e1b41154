// Tiles in shared memory, and the block's copies into them.
#pragma once

#include <numeric>

#include "kernels/cuda/ptx.cuh"

namespace ht::cuda {

// Rows of 16-byte chunks. Any 8 consecutive rows of one chunk cover all 32 banks: by an XOR swizzle
// when a row is a power of two wide, and by an odd pitch otherwise. An object holds one lane's
// offsets; the whole warp constructs it.
template <int Chunks>
struct Tile {
  static constexpr int kChunks = Chunks;
  static constexpr bool kSwizzled = (kChunks & (kChunks - 1)) == 0;
  static constexpr int kPitch = 16 * (kSwizzled ? kChunks : kChunks | 1);

  static HT_DEVICE uint32_t offset(uint32_t row, uint32_t chunk) {
    if constexpr (kSwizzled) chunk ^= kChunks >= 8 ? row % 8 : row % 8 / (8 / kChunks);
    return row * kPitch + chunk * 16;
  }

  // Moves an offset by a multiple of 8 rows, and by `chunks`, which must share no bit with the
  // chunk that the offset names. Constant moves fold into the instruction but for the XOR.
  static HT_DEVICE uint32_t moved(uint32_t offset, int rows, int chunks) {
    if constexpr (kSwizzled) return (offset ^ (chunks % 8 * 16)) + chunks / 8 * 128 + rows * kPitch;
    return offset + chunks * 16 + rows * kPitch;
  }

  // This lane's ldmatrix offset in 16 rows of 2 chunks, whose four matrices are taken down, then
  // across: an A operand, or two B operands when transposed.
  const uint32_t down_first = pinned(offset(lane_id() % 16, lane_id() / 16));

  // The same across, then down: two B operands, or an A operand when transposed.
  const uint32_t across_first =
      pinned(offset(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2));
};

// A matrix in global memory, with aligned rows of whole chunks.
struct Rows {
  std::byte* first;
  int64_t step;  // in bytes
  int count, chunks;
};

// The whole block's copy of consecutive groups of kRows rows into tiles. What lies outside the
// matrix becomes zeros, so a loop may run ahead of the data without a branch.
template <class Layout, int kRows, int kThreads>
struct RowCopier {
  static constexpr int kPassRows =
      std::gcd(kRows, std::bit_floor(unsigned{kThreads / Layout::kChunks}));
  static_assert(kPassRows % 8 == 0);
  const std::byte* source;
  int64_t pass_step;
  int rows_left;
  uint32_t target;

  HT_DEVICE explicit RowCopier(const Rows& rows) {
    const int row = threadIdx.x / Layout::kChunks, chunk = threadIdx.x % Layout::kChunks;
    source = rows.first + row * rows.step + chunk * 16;
    pass_step = kPassRows * rows.step;
    rows_left = chunk < rows.chunks ? rows.count - row : 0;
    target = pinned(Layout::offset(row, chunk));
  }

  HT_DEVICE void copy_next(uint32_t tile) {
    constexpr int kCopiers = kPassRows * Layout::kChunks;
    if (kCopiers < kThreads && threadIdx.x >= kCopiers) return;
#pragma unroll
    for (int row = 0; row < kRows; row += kPassRows, source += pass_step)
      copy16_or_zero_async(tile + target + row * Layout::kPitch, source, row < rows_left);
    rows_left -= kRows;
  }
};

// A ring of kStages buffers that copies run ahead through. `copy(stage)` starts the next step's
// copies; it is called kStages - 1 times too often, and must then read nothing.
template <int kStages, int kStageBytes, class Copy>
class Pipeline {
 public:
  HT_DEVICE explicit Pipeline(Copy& copy) : copy_(copy) {
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) fill(stage * kStageBytes);
  }
  HT_DEVICE ~Pipeline() { wait_copies<0>(); }

  // The address of the next step's stage. The whole block calls, having finished with the last.
  HT_DEVICE uint32_t next() {
    wait_copies<kStages - 2>();
    __syncthreads();
    fill(current_);
    current_ = current_ == (kStages - 1) * kStageBytes ? 0 : current_ + kStageBytes;
    return dynamic_shared_base() + current_;
  }

 private:
  HT_DEVICE void fill(uint32_t stage) {
    copy_(dynamic_shared_base() + stage);
    commit_copies();
  }

  Copy& copy_;
  uint32_t current_ = (kStages - 1) * kStageBytes;
};

}  // namespace ht::cuda

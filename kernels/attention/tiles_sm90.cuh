// How Hopper's attention kernels move tiles of [batch, heads, length, dim] in and out.
#pragma once

#include "kernels/attention/attention_sm90.hpp"
#include "kernels/attention/softmax_cuda.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace ht::cuda::sm90 {

struct Head {
  int batch, head;
};

// `flat` is batch * heads + head.
HT_DEVICE Head head_at(uint32_t flat, uint32_t heads) {
  return {static_cast<int>(flat / heads), static_cast<int>(flat % heads)};
}

constexpr int kWarpRows = 16;

// Its box is one panel of that many rows.
inline TensorMap map_rows(const Launcher& on, const View& heads, int rows) {
  return tensor_map(on, heads, {{3, kPanelColumns}, {2, rows}, {1}, {0}});
}

// Loads kColumns columns of kRows rows, the height of the map's box.
template <int kRows, int kColumns>
HT_DEVICE void load_tile(uint32_t to, const TensorMap& map, Head at, int row, uint32_t barrier,
                         int column = 0) {
#pragma unroll
  for (int panel = 0; panel < kColumns / kPanelColumns; ++panel)
    load_box(to + panel * kRows * kRowBytes, map, barrier, column + panel * kPanelColumns, row,
             at.head, at.batch);
}

// Stores a box's rows from each panel of a tile kRows high.
template <int kRows, int kColumns>
HT_DEVICE void store_tile(const TensorMap& map, Head at, int row, uint32_t from, int column = 0) {
#pragma unroll
  for (int panel = 0; panel < kColumns / kPanelColumns; ++panel)
    store_box(map, from + panel * kRows * kRowBytes, column + panel * kPanelColumns, row, at.head,
              at.batch);
}

// This lane's 16 bytes in the 16 columns from 16 * step, of 16 rows of a tile kRows high.
template <int kRows>
HT_DEVICE uint32_t fragment_address(uint32_t rows, int step) {
  const int lane = lane_id(), chunk = 2 * (step % 4) + lane / 16;
  return rows + (step / 4 * kRows + lane % 16) * kRowBytes + 16 * (chunk ^ lane % 8);
}

// Rounds a warp's accumulator into those 16 rows, with a factor for each of this lane's two.
template <class T, int kRows, int kCount>
HT_DEVICE void stage_rows(uint32_t rows, const float (&d)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int step = 0; step < kCount / 8; ++step) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = round_pair<T>(d[8 * step + 2 * i] * factor[i % 2],
                               d[8 * step + 2 * i + 1] * factor[i % 2]);
    store_matrices4(fragment_address<kRows>(rows, step), pairs);
  }
}

// Once the whole warp has staged its rows, lane 0 calls start_stores().
template <class StartStores>
HT_DEVICE void send_staged(const StartStores& start_stores) {
  fence_async_shared();
  __syncwarp();
  if (lane_id() != 0) return;
  start_stores();
  commit_stores();
}

}  // namespace ht::cuda::sm90

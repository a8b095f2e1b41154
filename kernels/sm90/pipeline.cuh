// The pipeline of every Hopper kernel: a loading thread fills a ring of buffers by TMA, and
// warpgroups multiply out of it.
#pragma once

#include "kernels/sm90/wgmma.cuh"

namespace ht::cuda::sm90 {

// One thread's position in a ring of buffers, each with a full and an empty barrier.
template <int kSlots>
struct Ring {
  static constexpr int kBarrierBytes = 16 * kSlots;
  uint32_t barriers, slot, parity;

  HT_DEVICE explicit Ring(uint32_t barriers, uint32_t position = 0)
      : barriers(barriers), slot(position % kSlots), parity(position / kSlots % 2) {}

  HT_DEVICE uint32_t full() const { return barriers + 8 * slot; }
  HT_DEVICE uint32_t empty() const { return barriers + 8 * (kSlots + slot); }
  HT_DEVICE uint32_t end() const { return barriers + kBarrierBytes; }

  HT_DEVICE void init(int writers, int readers) const {
    for (Ring at = *this; at.parity == 0; at.next()) {
      barrier_init(at.full(), writers);
      barrier_init(at.empty(), readers);
    }
  }

  // These return the current position, and move on.
  HT_DEVICE Ring next() {
    const Ring current = *this;
    if (++slot == kSlots) slot = 0, parity ^= 1;
    return current;
  }
  HT_DEVICE Ring next_full() {
    barrier_wait(full(), parity);
    return next();
  }
  HT_DEVICE Ring next_empty() {
    barrier_wait(empty(), parity ^ 1);
    return next();
  }
  HT_DEVICE Ring next_empty_or_trap() {
    barrier_wait_or_trap(empty(), parity ^ 1);
    return next();
  }
  // For the loading thread, which then starts copies of that many bytes.
  HT_DEVICE Ring next_to_fill(int bytes) {
    const Ring at = next_empty_or_trap();
    barrier_expect(at.full(), bytes);
    return at;
  }
};

// The barrier at which a loading thread outlives the warps that it feeds, to trap if they stall.
struct Watchdog {
  static constexpr int kBytes = 8;
  uint32_t barrier;

  HT_DEVICE void init(int warps) const { barrier_init(barrier, warps); }
  HT_DEVICE void leave(bool active = lane_id() == 0) const { barrier_arrive(barrier, active); }
  HT_DEVICE void outlive() const { barrier_wait_or_trap(barrier, 0); }
};

// One thread calls init(), which sets up the block's barriers, and all wait for it.
template <class Init>
HT_DEVICE void init_barriers(const Init& init) {
  if (threadIdx.x == 0) {
    init();
    fence_async_shared();
  }
  __syncthreads();
}

// Takes `steps` buffers, one or more; start(slot) starts products into `sums`. A buffer is released
// once the next one's products are in flight, so the tensor cores never wait for that.
template <int kSlots, int kCount, class Start>
HT_DEVICE void multiply_steps(Ring<kSlots>& ring, int steps, float (&sums)[kCount],
                              const Start& start) {
  uint32_t previous = 0;
  bool releases = false;
  pin(sums);
#pragma unroll 1
  for (int left = steps; left > 0; --left) {
    const auto at = ring.next_full();
    wgmma_begin();
    start(at.slot);
    wgmma_commit();
    wgmma_wait<1>();
    barrier_arrive(previous, releases);
    previous = at.empty();
    releases = lane_id() == 0;
  }
  wgmma_wait<0>(sums);
  barrier_arrive_warp(previous);
}

// Partial sums wait in global memory in accumulator order: `mine` is this thread's first float4,
// and its others follow at a distance of `threads`.
template <int kCount>
HT_DEVICE void park_sums(float4* mine, int threads, const float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4, mine += threads)
    *mine = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
}
template <int kCount>
HT_DEVICE void add_parked_sums(const float4* mine, int threads, float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4, mine += threads) {
    const float4 parked = *mine;
    sums[i] += parked.x, sums[i + 1] += parked.y, sums[i + 2] += parked.z, sums[i + 3] += parked.w;
  }
}

}  // namespace ht::cuda::sm90

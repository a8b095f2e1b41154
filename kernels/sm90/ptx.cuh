// Hopper's threads, barriers and bulk copies. Shared memory is named by 32-bit addresses.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/sm90/tensor_map.hpp"

namespace ht::cuda::sm90 {

constexpr int kGroupThreads = 128;  // of a warpgroup

// The swizzles repeat every 1024 bytes.
HT_DEVICE std::byte* tile_memory() {
  extern __shared__ __align__(1024) std::byte tile_bytes[];
  return tile_bytes;
}
HT_DEVICE uint32_t tile_base() {
  return static_cast<uint32_t>(__cvta_generic_to_shared(tile_memory()));
}

// The shuffle tells ptxas that a value is uniform, which keeps descriptors in uniform registers.
HT_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }
HT_DEVICE int warp_id() { return uniform(threadIdx.x / 32); }

// True in one lane, always the same. The whole warp calls.
HT_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Whole warpgroups call these. The new counts must not add up to more than the block began with.
template <int kCount>
HT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
HT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

HT_DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
HT_DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Needs fence_async_shared() and a block-wide barrier before use.
HT_DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Arrives, and holds the phase open until copies have delivered `bytes`, zero fill included.
HT_DEVICE void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

HT_DEVICE void barrier_arrive(uint32_t barrier, bool active = true) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
          barrier),
      "r"(int{active})
      : "memory");
}

// One arrival for a converged warp.
HT_DEVICE void barrier_arrive_warp(uint32_t barrier, bool active = true) {
  barrier_arrive(barrier, active && lane_id() == 0);
}

HT_DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{.reg .pred p;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "  @!p bra again;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

HT_DEVICE bool barrier_try_wait(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done;
}

// A loading thread waits with this, and last of all for its block's other warps to finish. So a
// stall anywhere in the block ends in an error after some 40 seconds, at no cost to those warps.
HT_DEVICE void barrier_wait_or_trap(uint32_t barrier, uint32_t parity) {
  const long long start = clock64();
  while (!barrier_try_wait(barrier, parity))
    if (clock64() - start > 1LL << 36) __trap();
}

// Each thread that wrote shared memory calls this before TMA or wgmma is told to read it.
HT_DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
HT_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Starts copying a box to shared memory. Elements outside the tensor arrive as zeros.
HT_DEVICE void load_box(uint32_t to, const TensorMap& map, uint32_t barrier, int i0, int i1, int i2,
                        int i3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(i0), "r"(i1), "r"(i2), "r"(i3)
      : "memory");
}
HT_DEVICE void load_box(uint32_t to, const TensorMap& map, uint32_t barrier, int i0, int i1, int i2,
                        int i3, int i4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(i0), "r"(i1), "r"(i2), "r"(i3), "r"(i4)
      : "memory");
}

// Starts copying a box to global memory. Elements outside the tensor are dropped, but along the
// first dimension only in whole 16 bytes.
HT_DEVICE void store_box(const TensorMap& map, uint32_t from, int i0, int i1, int i2, int i3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          &map),
      "r"(from), "r"(i0), "r"(i1), "r"(i2), "r"(i3)
      : "memory");
}

// Plain copies, whose addresses and sizes are multiples of 16 bytes.
HT_DEVICE void bulk_load(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}
HT_DEVICE void bulk_store(void* to, uint32_t from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}
HT_DEVICE void bulk_add(float* to, uint32_t from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

// These concern the calling thread's stores alone, which must have been read before the block ends.
HT_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
HT_DEVICE void wait_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
HT_DEVICE void wait_stores_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Four 8x8 matrices. Lanes 8i to 8i+7 give the addresses of the rows of matrix i.
HT_DEVICE void store_matrices4(uint32_t address, const uint32_t* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}
HT_DEVICE void store_matrices4_transposed(uint32_t address, const uint32_t* r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

// Volatile, so that ptxas leaves the load where it is written.
HT_DEVICE float2 load_shared8_here(uint32_t address) {
  float2 pair;
  asm volatile("ld.volatile.shared.v2.f32 {%0,%1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(address)
               : "memory");
  return pair;
}

HT_DEVICE void store_shared16(uint32_t address, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(address), "f"(v.x), "f"(v.y), "f"(v.z),
               "f"(v.w)
               : "memory");
}

}  // namespace ht::cuda::sm90

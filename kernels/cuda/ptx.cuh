// The sm_80 instructions of the matrix kernels. Shared memory is named by 32-bit addresses.
#pragma once

#include "kernels/cuda/numbers.cuh"

namespace ht::cuda {

// Returns x by way of a shuffle, which makes ptxas keep it in a register: short of registers, it
// would otherwise derive an address from the thread index again at each use. The whole warp calls.
HT_DEVICE uint32_t pinned(uint32_t x) { return __shfl_sync(kWholeWarp, x, lane_id()); }

// Hides how a value was made from nvcc's optimiser (not from ptxas), so that sums are built on it.
HT_DEVICE void make_opaque(uint32_t& x) { asm("" : "+r"(x)); }
HT_DEVICE void make_opaque(const std::byte*& x) { asm("" : "+l"(x)); }

HT_DEVICE std::byte* dynamic_shared() {
  extern __shared__ __align__(128) std::byte dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

HT_DEVICE uint32_t dynamic_shared_base() {
  return static_cast<uint32_t>(__cvta_generic_to_shared(dynamic_shared()));
}

// Starts a 16-byte copy to shared memory, or writes zeros without touching `from` when `inside` is
// false. Commit, wait and pass a barrier before another thread reads `to`.
HT_DEVICE void copy16_or_zero_async(uint32_t to, const void* from, bool inside) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n"
      "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(to),
      "l"(from), "r"(uint32_t{inside})
      : "memory");
}

HT_DEVICE void copy4_or_zero_async(uint32_t to, const void* from, bool inside) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n"
      "  cp.async.ca.shared.global [%0], [%1], 4, skip; }" ::"r"(to),
      "l"(from), "r"(uint32_t{inside})
      : "memory");
}

HT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when at most kPending of this thread's newest committed groups are unfinished.
template <int kPending>
HT_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8x8 matrices. Lanes 8i to 8i+7 give the addresses of the rows of matrix i.
HT_DEVICE void load_matrices4(uint32_t* r, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

HT_DEVICE void load_matrices4_transposed(uint32_t* r, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

HT_DEVICE void load_matrices2(uint32_t* r, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(r[0]), "=r"(r[1])
               : "r"(address)
               : "memory");
}

HT_DEVICE void load_matrices2_transposed(uint32_t* r, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
               : "=r"(r[0]), "=r"(r[1])
               : "r"(address)
               : "memory");
}

// The tensor cores would truncate.
HT_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

#define HT_MMA(SHAPE_AND_TYPES, WRAP)                                                        \
  asm("mma.sync.aligned." SHAPE_AND_TYPES                                                    \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "                                         \
      "{%0,%1,%2,%3};"                                                                       \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                       \
      : "r"(WRAP(a[0])), "r"(WRAP(a[1])), "r"(WRAP(a[2])), "r"(WRAP(a[3])), "r"(WRAP(b[0])), \
        "r"(WRAP(b[1])))

// c[16x8] += a * b, over 32 bytes of depth. Lane l holds c[l/4][2*(l%4) + {0,1}] in c[0] and c[1],
// and the same columns of row l/4 + 8 in c[2] and c[3].
template <class T>
HT_DEVICE void mma(float (&c)[4], const uint32_t* a, const uint32_t* b) {
  if constexpr (std::is_same_v<T, Bf16>)
    HT_MMA("m16n8k16.row.col.f32.bf16.bf16", );
  else if constexpr (std::is_same_v<T, Fp16>)
    HT_MMA("m16n8k16.row.col.f32.f16.f16", );
  else
    HT_MMA("m16n8k8.row.col.f32.tf32.tf32", round_to_tf32);
}

#undef HT_MMA
#define HT_MMA(TYPES)                                  \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." TYPES    \
      ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "            \
      "{%0,%1,%2,%3};"                                 \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(b))

// The same over 16 bytes, for half precision.
template <class T>
HT_DEVICE void mma_shallow(float (&c)[4], const uint32_t* a, uint32_t b) {
  if constexpr (std::is_same_v<T, Bf16>)
    HT_MMA("bf16.bf16");
  else
    HT_MMA("f16.f16");
}

#undef HT_MMA

HT_DEVICE void store_shared4(uint32_t address, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

HT_DEVICE uint32_t load_shared4(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

HT_DEVICE float2 load_shared8(uint32_t address) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0,%1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(address) : "memory");
  return v;
}

HT_DEVICE void load_shared16(float* v, uint32_t address) {
  asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3])
               : "r"(address)
               : "memory");
}

// Whoever reads `value` with load_acquire also sees this thread's earlier writes, and those that
// other threads of its block made before a barrier that it has passed.
HT_DEVICE void store_release(int* flag, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

HT_DEVICE int load_acquire(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

}  // namespace ht::cuda

// Warpgroup matrix products.
//
// A warp owns 16 rows of an accumulator. Its element i is at row lane / 4 + 8 * (i / 2 % 2) and
// column 8 * (i / 4) + 2 * (lane % 4) + i % 2. Eight consecutive elements, rounded in pairs, are
// the register operand A of a following product.
#pragma once

#include "kernels/sm90/ptx.cuh"

namespace ht::cuda::sm90 {

// Stops the compiler from moving a use of these registers across this point. Emits nothing.
template <int kCount>
HT_DEVICE void pin(float (&r)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(r[i])::"memory");
}
template <int kCount>
HT_DEVICE void pin(uint32_t (&r)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(r[i])::"memory");
}

// Opens a run of products. Name the arrays of theirs that ordinary instructions have written.
template <class... Arrays>
HT_DEVICE void wgmma_begin(Arrays&... arrays) {
  (pin(arrays), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

HT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending groups are in flight, which frees these arrays.
template <int kPending, class... Arrays>
HT_DEVICE void wgmma_wait(Arrays&... arrays) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(arrays), ...);
}

// A tile is a row of panels. A panel's rows hold 64 values in 128 bytes, with the 16-byte chunk c
// of row r at chunk c ^ (r % 8): the 128-byte swizzle of both TMA and wgmma.
constexpr int kPanelColumns = 64, kRowBytes = 128;

enum class Sum { over_columns, over_rows };

// An operand in shared memory, with rows of kBytes (128 or 64) in the swizzle of that size. Groups
// of eight rows are `group_bytes` apart, and panels `panel_bytes`. The swizzle follows absolute
// address bits, so `address` may be any row that TMA wrote, and both distances any number of rows.
template <Sum kSum, int kBytes = kRowBytes>
struct Operand {
  static constexpr int kTransposed = kSum == Sum::over_rows;
  uint32_t low, high;
  int group_bytes, panel_bytes;

  HT_DEVICE Operand(uint32_t address, int panel_bytes, int group_bytes = 8 * kBytes)
      : low((address & 0x3ffff) / 16 | (kTransposed ? panel_bytes / 16 << 16 : 0)),
        high(group_bytes / 16 | (kBytes == 128 ? 1U : 2U) << 30),
        group_bytes(group_bytes),
        panel_bytes(panel_bytes) {}

  HT_DEVICE Operand operator+(uint32_t bytes) const { return in_slot(bytes / 16, 16); }
  // The same place in a later buffer of a ring.
  HT_DEVICE Operand in_slot(uint32_t slot, int slot_bytes) const {
    Operand moved = *this;
    moved.low += slot * (slot_bytes / 16);
    return moved;
  }

  // The descriptor of the 16 terms from 16 * step.
  HT_DEVICE uint64_t at(int step) const {
    const int bytes = kTransposed ? step * 2 * group_bytes : step / 4 * panel_bytes + step % 4 * 32;
    uint64_t descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low + bytes / 16), "r"(high));
    return descriptor;
  }
};

// The operand that starts at `address`, in a tile kRows high.
template <int kRows>
HT_DEVICE auto summing_columns(uint32_t address) {
  return Operand<Sum::over_columns>(address, kRows * kRowBytes);
}
template <int kRows>
HT_DEVICE auto summing_rows(uint32_t address) {
  return Operand<Sum::over_rows>(address, kRows * kRowBytes);
}

// An unswizzled operand B of only 8 terms: 16 contiguous bytes for each column of the product.
// Terms 8 to 15 repeat them.
struct NarrowOperand {
  static constexpr int kTransposed = 0;
  uint32_t address;

  HT_DEVICE uint64_t at(int) const { return uint64_t{128 / 16} << 32 | (address & 0x3ffff) / 16; }
};

// d[64, kN] = a[64, 16] b[16, kN], plus d if `add`. A is a descriptor or four registers.
template <class T, int kN>
struct Wgmma;

// clang-format off
#define HT_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t \
                  "8,%" #t "9,"
#define HT_THIRTY HT_TEN() HT_TEN(1) HT_TEN(2)
#define HT_SIXTY HT_THIRTY HT_TEN(3) HT_TEN(4) HT_TEN(5)
#define HT_NINETY HT_SIXTY HT_TEN(6) HT_TEN(7) HT_TEN(8)
#define HT_NAMES_32 HT_THIRTY "%30,%31"
#define HT_NAMES_40 HT_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define HT_NAMES_48 HT_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define HT_NAMES_64 HT_SIXTY "%60,%61,%62,%63"
#define HT_NAMES_96 HT_NINETY "%90,%91,%92,%93,%94,%95"
#define HT_NAMES_128 HT_NINETY HT_TEN(9) HT_TEN(10) HT_TEN(11) \
                     "%120,%121,%122,%123,%124,%125,%126,%127"
#define HT_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                 "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define HT_D32(i) HT_D8(i), HT_D8(i + 8), HT_D8(i + 16), HT_D8(i + 24)
#define HT_VALUES_32 HT_D32(0)
#define HT_VALUES_40 HT_VALUES_32, HT_D8(32)
#define HT_VALUES_48 HT_VALUES_40, HT_D8(40)
#define HT_VALUES_64 HT_VALUES_32, HT_D32(32)
#define HT_VALUES_96 HT_VALUES_64, HT_D32(64)
#define HT_VALUES_128 HT_VALUES_96, HT_D32(96)
#define HT_OPCODE(type, n, count) "{.reg .pred p; setp.ne.b32 p, %" #count ", 0;" \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" HT_NAMES_##count "}, "
// i0 is the accumulator's length; i0 to i6 number the operands after it.
#define HT_WGMMA_OF(T, type, n, i0, i1, i2, i3, i4, i5, i6)                                      \
  template <> struct Wgmma<T, n> {                                                               \
    template <int kTransposedA, int kTransposedB>                                                \
    static HT_DEVICE void run(float* d, uint64_t a, uint64_t b, bool add) {                      \
      asm volatile(HT_OPCODE(type, n, i0) "%" #i1 ", %" #i2 ", p, 1, 1, %" #i3 ", %" #i4 ";}"    \
          : HT_VALUES_##i0                                                                       \
          : "r"(int{add}), "l"(a), "l"(b), "n"(kTransposedA), "n"(kTransposedB));                \
    }                                                                                            \
    template <int kTransposedB>                                                                  \
    static HT_DEVICE void run(float* d, const uint32_t* a, uint64_t b, bool add) {               \
      asm volatile(HT_OPCODE(type, n, i0) "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5      \
          ", p, 1, 1, %" #i6 ";}" : HT_VALUES_##i0                                               \
          : "r"(int{add}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposedB)); \
    }                                                                                            \
  };
#define HT_WGMMA(...) HT_WGMMA_OF(Bf16, "bf16", __VA_ARGS__) HT_WGMMA_OF(Fp16, "f16", __VA_ARGS__)
HT_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
HT_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
HT_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
HT_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
HT_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
HT_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

// Starts d[64, kN] = a b over kTerms terms, plus d if `add`. A is an Operand or packed registers.
template <class T, int kN, int kTerms, class A, class B>
HT_DEVICE void multiply(float* d, const A& a, const B& b, bool add = true) {
#pragma unroll
  for (int step = 0; step < kTerms / 16; ++step) {
    if constexpr (std::is_class_v<A>)
      Wgmma<T, kN>::template run<A::kTransposed, B::kTransposed>(d, a.at(step), b.at(step),
                                                                 add || step > 0);
    else
      Wgmma<T, kN>::template run<B::kTransposed>(d, a + 4 * step, b.at(step), add || step > 0);
  }
}

}  // namespace ht::cuda::sm90

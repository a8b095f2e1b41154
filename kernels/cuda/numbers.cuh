// Float formats, and the integer arithmetic of indices.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "runtime/dtype.hpp"

#define HT_DEVICE __device__ __forceinline__
#define HT_BOTH __host__ __device__ __forceinline__

namespace ht::cuda {

// A format, and the way that products of it are made. With float, there are four.
struct Bf16 {
  uint16_t bits;
};
struct Fp16 {
  uint16_t bits;
};
struct Tf32 {
  float value;
};

template <class T>
constexpr bool kIsHalf = sizeof(T) == 2;

// Calls body(T{}) with the type of a float dtype.
template <class Body>
void with_half(DType dtype, const Body& body) {
  dtype == DType::bf16 ? body(Bf16{}) : body(Fp16{});
}
template <class Body>
void with_float(DType dtype, const Body& body) {
  dtype == DType::f32 ? body(float{}) : with_half(dtype, body);
}

template <class T>
HT_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Bf16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// One instruction, if `half` (0 or 1) is known at compile time.
template <class T>
HT_DEVICE float widen(uint32_t pair, int half) {
  if constexpr (std::is_same_v<T, Bf16>)
    return __uint_as_float(half ? pair & 0xffff0000U : pair << 16);
  float value;
  if (half)
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h;}" : "=f"(value) : "r"(pair));
  else
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l;}" : "=f"(value) : "r"(pair));
  return value;
}

constexpr float kLog2E = 1.4426950408889634F, kLn2 = 0.6931471805599453F;

// One instruction; exp2f adds a test and two multiplications for subnormal results.
HT_DEVICE float exp2_flushed(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HT_DEVICE float reciprocal_flushed(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HT_BOTH constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Removes the lowest digit, of base `count`, from a block's number.
HT_DEVICE int take_digit(uint32_t& number, uint32_t count) {
  const int digit = number % count;
  number /= count;
  return digit;
}

// Division by multiplication, of numbers below 2^31.
struct Divisor {
  uint32_t value = 1, factor = 0, shift = 0;

  Divisor() = default;
  Divisor(int divisor) : value(divisor > 0 ? divisor : 1), shift(std::bit_width(value - 1)) {
    factor = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }

  HT_DEVICE uint32_t quotient(uint32_t number) const {
    return (__umulhi(number, factor) + number) >> shift;
  }
  HT_DEVICE uint32_t take_digit(uint32_t& number) const {
    const uint32_t whole = number;
    number = quotient(whole);
    return whole - number * value;
  }
};

HT_DEVICE int lane_id() { return threadIdx.x % 32; }
constexpr uint32_t kWholeWarp = ~0U;

// Sums over aligned teams of `width` lanes, a power of two; every member gets the same bits. The
// whole warp calls.
template <class Number>
HT_DEVICE Number team_sum(Number value, int width = 32) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2)
    if (step < width) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

// For thread 0, in an order fixed by the block's size, which is whole warps. A kernel calls it once
// for each `warps`, which has room for 32.
template <class Number>
HT_DEVICE Number block_sum(Number value, Number* warps) {
  value = team_sum(value);
  if (lane_id() == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return threadIdx.x < 32 ? team_sum(threadIdx.x < blockDim.x / 32 ? warps[threadIdx.x] : 0) : 0;
}

}  // namespace ht::cuda

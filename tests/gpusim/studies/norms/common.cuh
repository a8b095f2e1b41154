// What the three studies share: packed vectors for the kernels, then the checking harness.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "tests/gpusim/studies/cases.hpp"

using bf16 = __nv_bfloat16;

template <class Int>
__host__ __device__ constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

// kBytes of consecutive elements, moved by one instruction and kept packed until they are used.
// The address must be a multiple of kBytes.
template <class T, int kBytes = 16>
struct alignas(kBytes) Pack {
  static constexpr int kSize = kBytes / sizeof(T);
  uint32_t word[kBytes / 4];

  __device__ static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  __device__ void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  // One shift or mask an element. `i` must be known at compile time.
  __device__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4)
      return __uint_as_float(word[i]);
    else
      return __uint_as_float(i % 2 ? word[i / 2] & 0xffff0000u : word[i / 2] << 16);
  }

  __device__ static Pack round(const float (&value)[kSize]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) {
      if constexpr (sizeof(T) == 4)
        pack.word[i] = __float_as_uint(value[i]);
      else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
            : "=r"(pack.word[i])
            : "f"(value[2 * i + 1]), "f"(value[2 * i]));
    }
    return pack;
  }
};

// Sums over aligned teams of `width` lanes (a power of two up to 32); every member gets the same
// bits. The whole warp must call it.
template <class T>
__device__ __forceinline__ T team_sum(T value, int width) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2)
    if (step < width) value += __shfl_xor_sync(0xffffffffu, value, step);
  return value;
}

// Starts a 16-byte copy to shared memory, or writes zeros when `inside` is false. Both addresses
// must be 16-byte aligned. After commit and wait the caller may read `to`; other threads need a
// barrier too.
__device__ __forceinline__ void copy16_or_zero_async(void* to, const void* from, bool inside) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(uint32_t(__cvta_generic_to_shared(to))),
      "l"(from), "r"(inside ? 16 : 0)
      : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- Harness ----

#define CUDA_OK(call)                                                             \
  do {                                                                            \
    if (cudaError_t status = (call)) {                                            \
      std::printf("%s:%d: %s\n", __FILE__, __LINE__, cudaGetErrorString(status)); \
      std::exit(2);                                                               \
    }                                                                             \
  } while (0)

template <class Body>
__global__ void for_each_kernel(int64_t count, Body body) {
  for (int64_t i = blockIdx.x * int64_t{256} + threadIdx.x; i < count;
       i += gridDim.x * int64_t{256})
    body(i);
}

template <class Body>
void for_each(int64_t count, Body body) {
  for_each_kernel<<<std::min<int64_t>(ceil_div<int64_t>(count, 256), 4), 256>>>(count, body);
  CUDA_OK(cudaGetLastError());
}

// `copies` arrays of `count` elements, born as NaNs, each followed by a guard that must stay so.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count, int copies = 1)
      : count_(count), pitch_(ceil_div<int64_t>(count, 256) * 256 + 256), copies_(copies) {
    CUDA_OK(cudaMalloc(&data_, pitch_ * copies * sizeof(T)));
    poison();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(data_); }

  T* get(int copy = 0) const { return data_ + copy % copies_ * pitch_; }
  int64_t size() const { return count_; }
  void poison() { CUDA_OK(cudaMemset(data_, 0xff, pitch_ * copies_ * sizeof(T))); }
  void zero() { CUDA_OK(cudaMemset(data_, 0, count_ * sizeof(T))); }

  void copy_from(const T* from) {
    CUDA_OK(cudaMemcpy(data_, from, count_ * sizeof(T), cudaMemcpyDeviceToDevice));
  }
  // The last `count` elements of the first copy.
  const T* tail(int64_t count) const { return data_ + count_ - count; }

  void fill_normal(uint64_t seed, float mean = 0, float deviation = 1) {
    for (int copy = 0; copy < copies_; ++copy)
      for_each(count_, [=, out = get(copy)] __device__(int64_t i) {
        uint64_t bits = (i + (seed << 48) + (uint64_t(copy) << 36)) * 0x9e3779b97f4a7c15ull;
        for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 31) * 0xd6e8feb86659fd93ull;
        const float radius = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f));
        out[i] = T(mean + deviation * radius * cospif((bits >> 16 & 0xffffff) * 0x1p-23f));
      });
  }

  bool guard_intact() const {
    std::vector<unsigned char> guard(256 * sizeof(T));
    CUDA_OK(cudaMemcpy(guard.data(), data_ + count_, guard.size(), cudaMemcpyDeviceToHost));
    return std::all_of(guard.begin(), guard.end(), [](unsigned char byte) { return byte == 0xff; });
  }

 private:
  T* data_;
  int64_t count_, pitch_;
  int copies_;
};

// The sum of term(i) over [0, count), in fp64. Only checks use it, so its order is free.
template <class Term>
double total(int64_t count, Term term) {
  static Buffer<double> sum(1);
  sum.zero();
  const int64_t threads = std::min<int64_t>(count, 256);
  for_each(threads, [=, out = sum.get()] __device__(int64_t first) {
    double part = 0;
    for (int64_t i = first; i < count; i += threads) part += term(i);
    atomicAdd(out, part);
  });
  double result;
  CUDA_OK(cudaMemcpy(&result, sum.get(), sizeof result, cudaMemcpyDeviceToHost));
  return result;
}

// Relative L2 error; NaN if an element was left unwritten or the guard was overwritten.
template <class T>
double relative_error(const Buffer<T>& got, const Buffer<double>& want) {
  const T* g = got.get();
  const double* w = want.get();
  const double error = total(got.size(), [=] __device__(int64_t i) {
    return (float(g[i]) - w[i]) * (float(g[i]) - w[i]);
  });
  const double norm = total(got.size(), [=] __device__(int64_t i) { return w[i] * w[i]; });
  return got.guard_intact() ? std::sqrt(error / std::max(norm, 1e-300)) : NAN;
}

// Whether `part` equals the end of `whole` bit for bit, with no poison left in it.
template <class T>
bool same_as_tail(const Buffer<T>& part, const Buffer<T>& whole) {
  const auto* p = reinterpret_cast<const uint32_t*>(part.get());
  const auto* q = reinterpret_cast<const uint32_t*>(whole.tail(part.size()));
  return total(part.size() * sizeof(T) / 4,
               [=] __device__(int64_t i) { return double(p[i] != q[i] || p[i] == ~0u); }) == 0;
}

inline int failures = 0;

inline void expect(bool holds, const char* what) {
  if (!holds) std::printf("FAILED: %s\n", what), ++failures;
}

// A case passes if its expectations hold.
template <class Check>
void add_case(Cases& cases, const Check& check) {
  cases.add([&] { return check(), failures == 0; });
}

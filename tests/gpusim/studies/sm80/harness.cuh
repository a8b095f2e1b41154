// Host-side checking, shared by the programs.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "ptx.cuh"
#include "tests/gpusim/studies/cases.hpp"

#define CHECK(call)                                                             \
  if (cudaError_t status = (call); status != cudaSuccess) {                     \
    std::printf("%s:%d: %s\n", __FILE__, __LINE__, cudaGetErrorString(status)); \
    std::exit(2);                                                               \
  }

constexpr int kSets = 2;  // of each tensor; the second shows a write past the first
constexpr int kHelperBlocks = 2, kHelperThreads = 256;

#define GRID_LOOP(i, count) \
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : count_(count) {
    CHECK(cudaMalloc(&data_, count * sizeof(T)));
    poison();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(data_); }
  T* data() const { return data_; }
  int64_t count() const { return count_; }
  void poison() { CHECK(cudaMemset(data_, 0xff, count_ * sizeof(T))); }  // NaN in every float type
  void zero() { CHECK(cudaMemset(data_, 0, count_ * sizeof(T))); }
  T read(int64_t i) const {
    T value;
    CHECK(cudaMemcpy(&value, data_ + i, sizeof(T), cudaMemcpyDeviceToHost));
    return value;
  }

 private:
  T* data_;
  int64_t count_;
};

DEVICE uint64_t mix_bits(uint64_t x) {
  for (int round = 0; round < 3; ++round) x = (x ^ x >> 31) * 0x9e3779b97f4a7c15 + 1;
  return x;
}

static __global__ void fill_normal_kernel(bf16* x, int64_t count, uint64_t seed, float deviation) {
  GRID_LOOP(i, count) {
    const uint64_t bits = mix_bits(i + (seed << 40));
    const float radius = sqrtf(-2 * __logf(((bits >> 40) + 1) * 0x1p-24f));
    x[i] = deviation * radius * cospif((bits >> 16 & 0xffffff) * 0x1p-23f);
  }
}

inline void fill_normal(Buffer<bf16>& x, int seed, float deviation = 1) {
  fill_normal_kernel<<<kHelperBlocks, kHelperThreads>>>(x.data(), x.count(), seed, deviation);
}

static __global__ void digest_kernel(const bf16* x, int64_t count, unsigned long long* result) {
  unsigned long long hash = 0, unwritten = 0;
  GRID_LOOP(i, count) {
    hash += mix_bits(i << 16 | __bfloat16_as_ushort(x[i]));
    unwritten += !isfinite(float(x[i]));
  }
  atomicAdd(result, hash);
  atomicAdd(result + 1, unwritten);
}

struct Digest {
  uint64_t hash;  // equal for equal bits
  bool exact_cover;
};

// Of set 0 of a poisoned output. `exact_cover` says that it is all finite and the next set all
// poison.
inline Digest digest(const Buffer<bf16>& x) {
  const int64_t count = x.count() / kSets;
  Buffer<unsigned long long> result(4);
  result.zero();
  for (int set = 0; set < 2; ++set)
    digest_kernel<<<kHelperBlocks, kHelperThreads>>>(x.data() + set * count, count,
                                                     result.data() + 2 * set);
  return {result.read(0), result.read(1) == 0 && result.read(3) == count};
}

template <class Pair>
__global__ void error_kernel(int64_t count, Pair pair, double* sums) {
  double error = 0, norm = 0;
  GRID_LOOP(i, count) {
    const double2 p = pair(i);
    error += (p.x - p.y) * (p.x - p.y);
    norm += p.y * p.y;
  }
  if (error != 0) atomicAdd(sums, error);
  if (norm != 0) atomicAdd(sums + 1, norm);
}

// |got - want| / |want| over `count` values, where pair(i) gives {got, want} on the device. An
// all-zero `want` gives the absolute error, and NaN gives infinity.
template <class Pair>
double relative_error(int64_t count, Pair pair) {
  Buffer<double> sums(2);
  sums.zero();
  error_kernel<<<kHelperBlocks, kHelperThreads>>>(count, pair, sums.data());
  const double norm = sums.read(1), error = std::sqrt(sums.read(0) / (norm > 1e-20 ? norm : 1));
  return std::isnan(error) ? INFINITY : error;
}

template <class Body>
__global__ void for_each_kernel(int64_t count, Body body) {
  GRID_LOOP(i, count) body(i);
}

template <class Body>
void for_each(int64_t count, Body body) {
  for_each_kernel<<<kHelperBlocks, kHelperThreads>>>(count, body);
}

inline int multiprocessors() {
  int count;
  CHECK(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0));
  return count;
}

inline bool print_verdict(bool passed) {
  std::printf("  %s\n", passed ? "ok" : "FAILED");
  return passed;
}

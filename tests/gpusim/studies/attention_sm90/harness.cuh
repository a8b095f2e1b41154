// Test data and fp64 references. The references share no code with the kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

#include "host.cuh"
#include "tests/gpusim/studies/cases.hpp"

struct Case {
  const char* name;
  int batch, heads, queries, keys, dim;
  float spread = 1;  // standard deviation of the scaled scores

  float scale() const { return 1 / std::sqrt(float(dim)); }
  void print() const {
    std::printf("%-22s (%d,%d,%d,%d,%d)", name, batch, heads, queries, keys, dim);
  }
};

// Device memory that starts with every bit set, which is a NaN in bf16 and fp32.
template <class T>
struct Buffer {
  T* data;
  size_t count;

  explicit Buffer(size_t count, int byte = 0xff) : count(count) {
    CHECK(cudaMalloc(&data, count * sizeof(T)));
    CHECK(cudaMemset(data, byte, count * sizeof(T)));
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(data); }

  std::vector<T> read() const {
    std::vector<T> host(count);
    CHECK(cudaMemcpy(host.data(), data, count * sizeof(T), cudaMemcpyDeviceToHost));
    return host;
  }
};

__device__ inline uint64_t scramble(uint64_t x) {
  for (int round = 0; round < 3; ++round) x = (x ^ x >> 31) * 0x9e3779b97f4a7c15ull;
  return x ^ x >> 31;
}

static __global__ void fill_normal(bf16* data, size_t count, uint64_t seed, float deviation) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const uint64_t bits = scramble(i + (seed << 40));
    const float radius = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f));
    data[i] = deviation * radius * cospif((bits & 0xffffff) * 0x1p-23f);
  }
}

static __global__ void hash_rows(View t, unsigned long long* hash) {
  unsigned long long sum = 0;
  for (int64_t row = blockIdx.x; row < int64_t(t.batch) * t.heads * t.length; row += gridDim.x)
    for (int i = threadIdx.x; i < t.dim; i += blockDim.x)
      sum += scramble((row * t.dim + i) << 16 |
                      __bfloat16_as_ushort(t.row(row / t.length, row % t.length)[i]));
  atomicAdd(hash, sum);
}

inline unsigned long long hash(View t) {
  Buffer<unsigned long long> result(1, 0);
  hash_rows<<<2, 64>>>(t, result.data);
  return result.read()[0];
}

// Stored as [batch, length, heads, dim], as a projection leaves it, with NaN after the end.
// It is filled with normal values if it has a seed, and left NaN if not.
struct Tensor : View {
  static constexpr size_t kGuard = 1 << 12;
  Buffer<bf16> memory;

  Tensor(const Case& c, int length, int seed = 0, float deviation = 1)
      : memory(size_t(c.batch) * length * c.heads * c.dim + kGuard) {
    const int64_t row = c.heads * c.dim;
    static_cast<View&>(*this) = {memory.data, c.batch,      c.heads, length,
                                 c.dim,       length * row, c.dim,   row};
    if (seed) fill_normal<<<2, 256>>>(data, memory.count - kGuard, seed, deviation);
  }

  bool guard_intact() const {
    std::vector<uint16_t> guard(kGuard);
    CHECK(
        cudaMemcpy(guard.data(), data + memory.count - kGuard, 2 * kGuard, cudaMemcpyDeviceToHost));
    return std::count(guard.begin(), guard.end(), 0xffff) == kGuard;
  }
};

// The last head alone, from `first_row` on.
inline View last_head(View t, int first_row = 0) {
  t.data = t.row(t.batch * t.heads - 1, first_row);
  t.batch = t.heads = 1;
  t.length -= first_row;
  return t;
}

__device__ inline double dot(const bf16* a, const bf16* b, int count) {
  double sum = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) sum += double(float(a[i])) * float(b[i]);
  return sum;
}

// Every checked row is a weighted sum of the rows of `terms`. One block compares one row.
template <class Weight>
__global__ void compare_rows(View result, View terms, Weight weight, int stride, double* scratch,
                             double* squares) {
  const int64_t index = int64_t(blockIdx.x) * stride;
  const int head = index / result.length, row = index % result.length;
  double* weights = scratch + size_t(blockIdx.x) * terms.length;
  for (int j = threadIdx.x; j < terms.length; j += blockDim.x) weights[j] = weight(head, row, j);
  __syncthreads();
  for (int i = threadIdx.x; i < result.dim; i += blockDim.x) {
    const bf16* column = terms.row(head, 0) + i;
    double sum = 0, total = 0;
    for (int j = 0; j < terms.length; ++j)
      sum += weights[j] * float(column[j * terms.row_stride]), total += weights[j];
    const double exact = weight.finish(sum, total, index),
                 error = float(result.row(head, row)[i]) - exact;
    atomicAdd(squares, error * error);
    atomicAdd(squares + 1, exact * exact);
  }
}

// |result - exact| / |exact| over every row of a small tensor, or about 24 rows of a large one.
template <class Weight>
double relative_error(View result, View terms, Weight weight) {
  const int rows = result.batch * result.heads * result.length;
  const int stride = rows > 48 ? rows / 24 | 1 : 1, samples = ceil_div(rows, stride);
  Buffer<double> scratch(size_t(samples) * terms.length), squares(2, 0);
  compare_rows<<<samples, 64>>>(result, terms, weight, stride, scratch.data, squares.data);
  const std::vector<double> sums = squares.read();
  return std::sqrt(sums[0] / sums[1]);
}

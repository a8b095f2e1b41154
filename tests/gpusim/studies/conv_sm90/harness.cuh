// Host-side support for the studies: guarded buffers, tensor maps and error measures.
#pragma once
#include <cuda.h>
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

#define CHECK(call)                                                                \
  do {                                                                             \
    if (int status = int(call)) {                                                  \
      std::printf("%s:%d: %s gave error %d\n", __FILE__, __LINE__, #call, status); \
      std::exit(2);                                                                \
    }                                                                              \
  } while (0)

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

inline int multiprocessors() {
  int count;
  CHECK(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, 0));
  return count;
}

// One dimension of a bf16 tensor map, innermost first. Strides are in elements, in any order.
struct Axis {
  int64_t size, stride;
  int box, step = 1;
};

inline CUtensorMap tensor_map(const void* base, std::vector<Axis> axes) {
  static decltype(&cuTensorMapEncodeTiled) encode;
  if (!encode)
    CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000,
                                           cudaEnableDefault, nullptr));
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5];
  for (size_t i = 0; i < axes.size(); ++i) {
    sizes[i] = axes[i].size, strides[i] = axes[i].stride * sizeof(bf16);
    box[i] = axes[i].box, steps[i] = axes[i].step;
  }
  CUtensorMap map;
  CHECK(encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, axes.size(), const_cast<void*>(base), sizes,
               strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

__host__ __device__ inline uint64_t mix(uint64_t z) {
  z = (z + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

template <class Body>
__global__ void for_each_kernel(int64_t count, Body body) {
  for (int64_t i = blockIdx.x * 256ll + threadIdx.x; i < count; i += gridDim.x * 256ll) body(i);
}
template <class Body>
void for_each(int64_t count, Body body, cudaStream_t stream = nullptr) {
  for_each_kernel<<<std::min<int64_t>((count + 255) / 256, 4), 256, 0, stream>>>(count, body);
  CHECK(cudaGetLastError());
}

// Device memory that starts as NaN, with NaN guards on both sides.
template <class T>
struct Buffer {
  static constexpr int kGuard = 4096;
  T* data;
  int64_t size;

  explicit Buffer(int64_t count) : size(count) {
    CHECK(cudaMallocAsync(&data, (size + 2 * kGuard) * sizeof(T), nullptr));
    CHECK(cudaMemset(data, 0xff, (size + 2 * kGuard) * sizeof(T)));
    data += kGuard;
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFreeAsync(data - kGuard, nullptr); }

  std::vector<T> read(int64_t first, int64_t count) const {
    std::vector<T> host(count);
    CHECK(cudaMemcpy(host.data(), data + first, count * sizeof(T), cudaMemcpyDeviceToHost));
    return host;
  }
  void randomize(uint64_t seed, float deviation = 1) {
    for_each(size, [=, out = data] __device__(int64_t i) {
      uint64_t bits = mix(mix(seed) + i);
      float radius = sqrtf(-2 * __logf((float(bits >> 40) + 0.5f) / 16777217.f));
      out[i] = T(deviation * radius * __cosf(float(bits & 0xffffff) * (6.2831853f / 16777216)));
    });
  }
};

template <class Predicate>
int64_t count_if(int64_t count, Predicate predicate) {
  Buffer<unsigned long long> total(1);
  CHECK(cudaMemset(total.data, 0, 8));
  for_each(count, [=, out = total.data] __device__(int64_t i) {
    if (predicate(i)) atomicAdd(out, 1);
  });
  return total.read(0, 1)[0];
}

template <class T>
bool same_bits(const T* a, const T* b, int64_t count) {
  auto p = reinterpret_cast<const uint16_t*>(a), q = reinterpret_cast<const uint16_t*>(b);
  return !count_if(count * sizeof(T) / 2, [=] __device__(int64_t i) { return p[i] != q[i]; });
}

// Relative L2 error against fp64, over all elements or `samples` random ones; NaN if any element
// is unwritten or a guard is overwritten. The exact element i is the sum of term(i, j), j < terms.
template <class T, class Term>
double relative_error(const Buffer<T>& out, int64_t samples, int64_t terms, Term term) {
  const T* data = out.data;
  int64_t size = out.size, guard = out.kGuard;
  if (count_if(size + 2 * guard, [=] __device__(int64_t i) {
        return isnan(float(data[i - guard])) != (i < guard || i >= guard + size);
      }))
    return NAN;
  samples = std::min(samples, size);
  Buffer<double2> pairs(samples);
  for_each(samples * 32, [=, result = pairs.data] __device__(int64_t thread) {
    int64_t sample = thread / 32, i = samples == size ? sample : mix(sample) % size;
    double sum = 0;
    for (int64_t j = thread % 32; j < terms; j += 32) sum += term(i, j);
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    if (thread % 32 == 0) result[sample] = {double(float(data[i])), sum};
  });
  double error = 0, norm = 0;
  for (double2 pair : pairs.read(0, samples))
    error += (pair.x - pair.y) * (pair.x - pair.y), norm += pair.y * pair.y;
  return std::sqrt(error / norm);
}

// Programs about size: a card's limits, a launch's traffic, a large model and a large tensor.
#include "tests/gpusim/examples/examples.hpp"

__global__ void touch_shared(int* out) {
  extern __shared__ int values[];
  values[threadIdx.x] = 1;
  __syncthreads();
  *out = values[0];
}

__global__ void __maxnreg__(128) use_registers() {}

const char* launched() { return cudaGetErrorName(cudaGetLastError()); }

void limits(bool) {
  int* out = unwritten(1);
  int most = 0, count = 0;
  while (
      !cudaFuncSetAttribute(touch_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, most + 1024))
    most += 1024;
  cudaGetLastError();
  CHECK(cudaGetDeviceCount(&count));
  std::printf("gpus %d\nshared_kib %d\n", count, most / 1024);
  touch_shared<<<1, 1, most>>>(out);
  std::printf("all_shared %s\n", launched());
  touch_shared<<<1, 1, most + 1>>>(out);
  std::printf("more_shared %s\n", launched());
  touch_shared<<<dim3(1, 65536), 1, 4>>>(out);
  std::printf("tall_grid %s\n", launched());
  use_registers<<<1, 512>>>();
  std::printf("all_registers %s\n", launched());
  use_registers<<<1, 513>>>();
  std::printf("more_registers %s\n", launched());
}

__global__ void gather(int* out, const int* in, int stride) {
  __shared__ int values[32 * 32];
  values[threadIdx.x * stride] = in[threadIdx.x * stride];
  __syncwarp();
  out[threadIdx.x] = values[0];
}

__global__ void multiply_thrice(float* out) {
  float d[4] = {};
  for (int i = 0; i < 3; ++i)
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, "
        "{%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(0));
  out[threadIdx.x] = d[0];
}

void traffic(bool) {
  for (const int stride : {1, 2, 32}) gather<<<1, 32>>>(unwritten(32), zeros(32 * 32), stride);
  multiply_thrice<<<1, 32>>>(unwritten<float>(32));
}

template <class Index>
__global__ void mark(uint8_t* out) {
  out[static_cast<Index>(blockIdx.x * int64_t{blockDim.x} + threadIdx.x)] = 7;
}

// Each GPU gets its share of 12 billion parameters, at 16 bytes each with AdamW.
void large_model(bool broken) {
  int gpus = 0;
  CHECK(cudaGetDeviceCount(&gpus));
  const size_t share = 12'000'000'000 / gpus;
  uint8_t* state = nullptr;
  for (int gpu = 0; gpu < gpus; ++gpu) {
    CHECK(cudaSetDevice(gpu));
    for (int part = 0; part < 4; ++part) {
      if (gpu == 0 || !broken) state = unwritten<uint8_t>(4 * share);
      mark<int64_t><<<4 * share / 1024, 1024>>>(state);
      CHECK(cudaGetLastError());
    }
  }
}

void large_tensor(bool broken) {
  constexpr size_t kBytes = (size_t{1} << 31) + 4096;
  uint8_t* bytes = unwritten<uint8_t>(kBytes);
  (broken ? mark<int32_t> : mark<int64_t>)<<<kBytes / 1024, 1024>>>(bytes);
  CHECK(fetch(bytes) != 7 || fetch(bytes + kBytes - 1) != 7);
}

void reuse_in_stream(bool) {
  for (int i = 0; i < 20; ++i) {
    void* scratch;
    CHECK(cudaMallocAsync(&scratch, 1 << 30, nullptr));
    CHECK(cudaFreeAsync(scratch, nullptr));
  }
}

struct View {
  const int* data;
  int64_t first;
  const void* tag;  // only compared
};

__global__ void read_view(int* out, int at, View view) {
  if (out != nullptr && view.tag != nullptr) out[at] = view.data[view.first];
}

void host_argument(bool broken) {
  int on_host = 0;
  read_view<<<1, 1>>>(broken ? &on_host : nullptr, 0, {zeros(1), 0, &on_host});
}

void host_member(bool broken) {
  int on_host = 0;
  read_view<<<1, 1>>>(zeros(1), 0, {broken ? &on_host : zeros(1), 0, &on_host});
}

void stray_argument(bool broken) {
  read_view<<<1, 1>>>(zeros(4) - 8, 8, {zeros(4) - 8, 8, ""});
  read_view<<<1, 1>>>(zeros(4) + 4 + broken, -1, {zeros(4) + 8, -8, ""});
}

int main(int argc, char** argv) {
  return run_example(argc, argv,
                     {{"limits", limits},
                      {"traffic", traffic},
                      {"large_model", large_model},
                      {"large_tensor", large_tensor},
                      {"reuse_in_stream", reuse_in_stream},
                      {"host_argument", host_argument},
                      {"host_member", host_member},
                      {"stray_argument", stray_argument}});
}

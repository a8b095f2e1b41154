// Faults with Hopper's asynchronous instructions and clusters.
#include <cooperative_groups.h>

#include "tests/gpusim/examples/examples.hpp"

#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

__global__ void store_in_bulk(int* out, bool fences, bool waits) {
  __shared__ alignas(16) int values[32];
  values[threadIdx.x] = threadIdx.x;
  if (fences) PTX("fence.proxy.async;" ::);
  __syncthreads();
  if (threadIdx.x != 0) return;
  const uint32_t from = shared_address(values);
  // Planted: no_proxy_fence, no_store_wait
  PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128;" ::"l"(out), "r"(from));
  PTX("cp.async.bulk.commit_group;" ::);
  if (waits) PTX("cp.async.bulk.wait_group.read 0;" ::);
}

__device__ bool has_ended(uint32_t barrier) {
  int ended;
  PTX("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p;}"
      : "=r"(ended)
      : "r"(barrier));
  return ended;
}

__global__ void load_in_bulk(int* out, const int* in, int expected_bytes, bool retries) {
  __shared__ alignas(16) int values[4];
  __shared__ uint64_t state;
  const uint32_t barrier = shared_address(&state);
  PTX("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier));
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(expected_bytes));
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];" ::
          "r"(shared_address(values)),
      "l"(in), "r"(barrier));
  while (!has_ended(barrier) && retries) continue;  // Planted: wrong_byte_count
  *out = values[0];                                 // Planted: no_retry
}

template <bool kFences, bool kWaits>
__global__ void multiply(float* out) {
  __shared__ alignas(128) uint4 tile[128];
  tile[threadIdx.x] = {};
  PTX("fence.proxy.async;" ::);
  __syncthreads();
  const uint64_t descriptor = shared_address(tile) / 16 | 8ULL << 16 | 16ULL << 32;
  float d[4] = {out[threadIdx.x], 1, 2, 3};
  if (kFences) PTX("wgmma.fence.sync.aligned;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) :);
  // Planted: no_wgmma_fence
  PTX("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "l"(descriptor));
  PTX("wgmma.commit_group.sync.aligned;" ::);
  if (kWaits) PTX("wgmma.wait_group.sync.aligned 0;" : "+f"(d[0]) :);
  out[threadIdx.x] = d[0];  // Planted: no_wgmma_wait
}

__global__ void __cluster_dims__(2, 1, 1) read_neighbour(int* out, bool meets, bool stays) {
  __shared__ int value;
  const auto cluster = cooperative_groups::this_cluster();
  cluster.sync();
  value = 1;
  if (meets) cluster.sync();
  // Planted: neighbour_gone, no_cluster_barrier
  out[blockIdx.x] = *cluster.map_shared_rank(&value, blockIdx.x ^ 1);
  if (stays) cluster.sync();
}

__global__ void __launch_bounds__(384, 1) share_registers(bool gives) {
  if (threadIdx.x < 128) {
    if (gives) PTX("setmaxnreg.dec.sync.aligned.u32 40;" ::);
  } else {
    PTX("setmaxnreg.inc.sync.aligned.u32 232;" ::);  // Planted: no_registers
  }
}

void run_multiply(void (*kernel)(float*)) { kernel<<<1, 128>>>(zeros<float>(128)); }

const Examples kExamples{
    {"no_proxy_fence", [](bool broken) { store_in_bulk<<<1, 32>>>(zeros(32), !broken, true); }},
    {"no_store_wait", [](bool broken) { store_in_bulk<<<1, 32>>>(zeros(32), true, !broken); }},
    {"no_retry", [](bool broken) { load_in_bulk<<<1, 1>>>(zeros(1), zeros(4), 16, !broken); }},
    {"wrong_byte_count",
     [](bool broken) { load_in_bulk<<<1, 1>>>(zeros(1), zeros(4), broken ? 32 : 16, true); }},
    {"no_wgmma_fence",
     [](bool broken) { run_multiply(broken ? multiply<false, true> : multiply<true, true>); }},
    {"no_wgmma_wait",
     [](bool broken) { run_multiply(broken ? multiply<true, false> : multiply<true, true>); }},
    {"no_cluster_barrier", [](bool broken) { read_neighbour<<<2, 1>>>(zeros(2), !broken, true); }},
    {"neighbour_gone", [](bool broken) { read_neighbour<<<2, 1>>>(zeros(2), true, !broken); }},
    {"no_registers", [](bool broken) { share_registers<<<1, 384>>>(!broken); }},
};

int main(int argc, char** argv) { return run_example(argc, argv, kExamples); }

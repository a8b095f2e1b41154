// Faults inside kernels, in instructions that every architecture has.
#include <cuda/atomic>

#include "tests/gpusim/examples/examples.hpp"

using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;

__global__ void fill(int* out, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = i;  // Planted: past_the_end, after_free, peer_pointer
}

__global__ void index_shared(int* out, int shift) {
  extern __shared__ int values[];
  values[threadIdx.x + shift] = 1;  // Planted: past_shared
  __syncthreads();
  out[threadIdx.x] = values[31 - threadIdx.x];
}

__global__ void copy_wide(int4* to, const int4* from) {
  *to = *from;  // Planted: misaligned, unwritten_global
}

__global__ void read_shared(int* out, int writers) {
  __shared__ int values[32];
  if (threadIdx.x < writers) values[threadIdx.x] = 1;
  __syncthreads();
  out[threadIdx.x] = values[31 - threadIdx.x];  // Planted: unwritten_shared
}

__global__ void read_local(int* out, int written, int at) {
  int values[16];
  for (int i = 0; i < written; ++i) values[i] = out[i];
  *out = values[at];  // Planted: unwritten_local
}

// Whichever side comes second is reported, so both are on one line.
#define EXCHANGE(meet) (values[threadIdx.x] = threadIdx.x, meet, values[threadIdx.x ^ distance])

__global__ void swap_between_warps(int* out, int distance, bool broken) {
  __shared__ int values[64];
  out[threadIdx.x] = EXCHANGE(broken ? __syncwarp() : __syncthreads());  // Planted: between_warps
}

__global__ void swap_between_lanes(int* out, int distance, bool broken) {
  __shared__ int values[32];
  out[threadIdx.x] = EXCHANGE(broken ? void() : __syncwarp());  // Planted: between_lanes
}

__global__ void store_by_block(int* out, int step) {
  out[blockIdx.x * step] = blockIdx.x;  // Planted: between_blocks
}

// Blocks add to one sum in turn, as a repeatable backward pass does.
template <cuda::memory_order kRead, cuda::memory_order kWrite>
__global__ void add_in_turn(float* sum, int* turn) {
  while (Flag(*turn).load(kRead) != blockIdx.x) continue;
  *sum += 1;  // Planted: relaxed_read, relaxed_write
  Flag(*turn).store(blockIdx.x + 1, kWrite);
}

__global__ void add_between_fences(float* sum, int* turn, bool fences) {
  while (Flag(*turn).load(cuda::memory_order_relaxed) != blockIdx.x) continue;
  __threadfence();
  *sum += 1;  // Planted: no_fence
  if (fences) __threadfence();
  atomicAdd(turn, 1);
}

// The reader made the last of the atomic writes itself.
__global__ void count_lanes(int* count, int* out, bool meets) {
  atomicAdd(count, 1);
  if (meets) __syncwarp();
  if (threadIdx.x == 31) *out = *count;  // Planted: own_atomic_last
}

// The last block takes the sum and resets the tickets. Its own lanes must not hide other blocks.
__global__ void sum_blocks(int* sum, int* tickets, int* out, bool fences, bool clears) {
  atomicAdd(sum, 1);
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (fences) __threadfence();
  if (atomicAdd(tickets, 1) != gridDim.x - 1) return;
  __threadfence();
  *tickets = 0;
  clears ? * sum = 0 : * out = *sum;  // Planted: unfenced_sum, unfenced_clear
}

__global__ void copy_async(int* out, const int* in, bool waits, bool reads) {
  __shared__ int values[32];
  const uint32_t to = shared_address(&values[threadIdx.x]);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(in));  // Planted: no_end
  if (waits) asm volatile("cp.async.wait_all;" ::: "memory");
  if (reads) out[threadIdx.x] = values[threadIdx.x];  // Planted: no_copy_wait
}

__global__ void meet_in_branches(int* out, int split) {
  if (threadIdx.x < split) {
    asm volatile("bar.sync 0; // one");  // Planted: two_barriers, half_a_warp
    out[threadIdx.x] = 1;
  } else {
    asm volatile("bar.sync 0; // another");  // Planted: two_barriers, half_a_warp
  }
}

__global__ void shuffle(int* out, unsigned mask) {
  out[threadIdx.x] = __shfl_sync(mask, threadIdx.x, 0);  // Planted: outside_mask
}

__global__ void count_threads(int expected) {
  asm volatile("bar.sync 1, %0;" ::"r"(expected));  // Planted: too_few_arrive
}

__global__ void meet_whole_grid(int* arrived) {
  if (threadIdx.x == 0) atomicAdd(arrived, 1);
  while (Flag(*arrived).load(cuda::memory_order_acquire) < gridDim.x) continue;  // Planted: crowd
}

__global__ void count_while_waiting(int* arrived, int* rounds, int awaited) {
  atomicAdd(arrived, 1);
  while (atomicAdd(arrived, 0) < awaited) atomicAdd(rounds, 1);  // Planted: busy_wait
}

__global__ void wait_without_atomics(const int* flag, int awaited) {
  while (__ldcg(flag) != awaited) asm volatile("" ::: "memory");  // Planted: plain_wait
}

__global__ void poll_and_give_up(const volatile int* flag, int rounds) {
  for (int i = 0; i < rounds && *flag == 0; ++i) continue;  // Planted: long_poll
}

__global__ void trap_if(bool broken) {
  if (broken) asm volatile("trap;");  // Planted: trap
}

__global__ void run_unknown(bool broken) {
  if (broken) asm volatile("pmevent 1;");  // Planted: unknown_instruction
}

__global__ void print_if(bool broken) {
  if (broken) printf("%d\n", threadIdx.x);  // Planted: call
}

__device__ int table[2] = {1, 2};
__device__ int* second = table + 1;

template <bool kFollowsPointer>
__global__ void read_second(int* out) {
  *out = kFollowsPointer ? *second : table[1];  // Planted: address_in_variable
}

constexpr auto kRelaxed = cuda::memory_order_relaxed, kAcquire = cuda::memory_order_acquire,
               kRelease = cuda::memory_order_release;

void take_turns(void (*kernel)(float*, int*)) {
  float* sum = zeros<float>(1);
  kernel<<<9, 1>>>(sum, zeros(1));
  CHECK(fetch(sum) != 9);
}

template <bool kClears>
void run_sum(bool broken) {
  sum_blocks<<<8, 64>>>(zeros(1), zeros(1), zeros(1), !broken, kClears);
}

void use_after_free(bool broken) {
  int* out = unwritten(32);
  if (broken) CHECK(cudaFree(out));
  fill<<<1, 32>>>(out, 32);
}

void use_peer(bool broken) {
  int* out = unwritten(32);
  CHECK(cudaSetDevice(1));
  if (!broken) CHECK(cudaDeviceEnablePeerAccess(0, 0));
  fill<<<1, 32>>>(out, 32);
}

void crowd(bool broken) {
  int per_sm = 0, sms = 0;
  CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, meet_whole_grid, 256, 0));
  CHECK(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
  meet_whole_grid<<<per_sm * sms + broken, 256>>>(zeros(1));
}

const Examples kExamples{
    {"past_the_end", [](bool broken) { fill<<<4, 32>>>(unwritten(100), 100 + broken); }},
    {"past_shared", [](bool broken) { index_shared<<<1, 32, 128>>>(unwritten(32), broken); }},
    {"after_free", use_after_free},
    {"misaligned",
     [](bool broken) {
       copy_wide<<<1, 1>>>(unwritten<int4>(1), reinterpret_cast<int4*>(zeros(8) + broken));
     }},
    {"unwritten_global",
     [](bool broken) {
       int4* from = unwritten<int4>(1);
       CHECK(cudaMemset(from, 0, 16 - broken));
       copy_wide<<<1, 1>>>(unwritten<int4>(1), from);
     }},
    {"unwritten_shared", [](bool broken) { read_shared<<<1, 32>>>(unwritten(32), 32 - broken); }},
    {"unwritten_local", [](bool broken) { read_local<<<1, 1>>>(zeros(16), 5 - broken, 4); }},
    {"between_warps", [](bool broken) { swap_between_warps<<<1, 64>>>(zeros(64), 32, broken); }},
    {"between_lanes", [](bool broken) { swap_between_lanes<<<1, 32>>>(zeros(32), 1, broken); }},
    {"between_blocks", [](bool broken) { store_by_block<<<2, 1>>>(unwritten(2), !broken); }},
    {"relaxed_read",
     [](bool broken) {
       take_turns(broken ? add_in_turn<kRelaxed, kRelease> : add_in_turn<kAcquire, kRelease>);
     }},
    {"relaxed_write",
     [](bool broken) {
       take_turns(broken ? add_in_turn<kAcquire, kRelaxed> : add_in_turn<kAcquire, kRelease>);
     }},
    {"no_fence",
     [](bool broken) { add_between_fences<<<9, 1>>>(zeros<float>(1), zeros(1), !broken); }},
    {"own_atomic_last", [](bool broken) { count_lanes<<<1, 32>>>(zeros(1), zeros(1), !broken); }},
    {"unfenced_sum", run_sum<false>},
    {"unfenced_clear", run_sum<true>},
    {"no_copy_wait",
     [](bool broken) { copy_async<<<1, 32>>>(zeros(32), zeros(1), !broken, true); }},
    {"no_end", [](bool broken) { copy_async<<<1, 32>>>(zeros(32), zeros(1), !broken, false); }},
    {"two_barriers", [](bool broken) { meet_in_branches<<<1, 64>>>(zeros(64), broken ? 32 : 64); }},
    {"half_a_warp", [](bool broken) { meet_in_branches<<<1, 32>>>(zeros(32), broken ? 16 : 32); }},
    {"outside_mask", [](bool broken) { shuffle<<<1, 32>>>(zeros(32), broken ? 0xffff : ~0U); }},
    {"too_few_arrive", [](bool broken) { count_threads<<<1, 64>>>(broken ? 96 : 64); }},
    {"crowd", crowd},
    {"busy_wait",
     [](bool broken) { count_while_waiting<<<8, 1>>>(zeros(1), zeros(1), 8 + broken); }},
    {"plain_wait", [](bool broken) { wait_without_atomics<<<1, 1>>>(zeros(1), broken); }},
    {"long_poll", [](bool broken) { poll_and_give_up<<<1, 1>>>(zeros(1), broken ? 20000 : 400); }},
    {"peer_pointer", use_peer},
    {"trap", [](bool broken) { trap_if<<<1, 1>>>(broken); }},
    {"unknown_instruction", [](bool broken) { run_unknown<<<1, 1>>>(broken); }},
    {"call", [](bool broken) { print_if<<<1, 1>>>(broken); }},
    {"address_in_variable",
     [](bool broken) { (broken ? read_second<true> : read_second<false>)<<<1, 1>>>(zeros(1)); }},
};

int main(int argc, char** argv) { return run_example(argc, argv, kExamples); }

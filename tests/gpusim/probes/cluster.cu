// Clusters: special registers, mapa, remote loads, stores and arrivals, and multicast. sm_90a.
#include "tma.h"

#define SPECIAL(name)                                      \
  [] {                                                     \
    uint32_t value;                                        \
    asm volatile("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                                          \
  }()

__device__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
__device__ uint32_t in_block(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
__device__ void init_for_cluster(uint32_t barrier, uint32_t arrivals) {
  if (threadIdx.x == 0) barrier_init(barrier, arrivals);
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_async_proxy();
  cluster_sync();
}

__global__ void __cluster_dims__(2, 2, 1) identify(uint32_t* registers, uint32_t* addresses) {
  extern __shared__ uint32_t dynamic[];
  const int block = blockIdx.y * gridDim.x + blockIdx.x;
  const uint32_t values[] = {SPECIAL("cluster_ctarank"), SPECIAL("cluster_nctarank"),
                             SPECIAL("cluster_ctaid.x"), SPECIAL("cluster_ctaid.y"),
                             SPECIAL("clusterid.x"),     SPECIAL("clusterid.y"),
                             SPECIAL("nclusterid.x"),    SPECIAL("nclusterid.y")};
  for (int i = 0; i < 8; ++i) registers[block * 8 + i] = values[i];
  addresses[block * 2] = shared_address(dynamic);
  addresses[block * 2 + 1] = in_block(shared_address(dynamic), 3);
}

void identity_cases() {
  Words registers, addresses;
  for (uint32_t y = 0; y < 4; ++y)
    for (uint32_t x = 0; x < 6; ++x) {
      const uint32_t rank = y % 2 * 2 + x % 2;
      registers.insert(registers.end(), {rank, 4, x % 2, y % 2, x / 2, y / 2, 3, 2});
      // A block's own shared addresses carry its rank in the top byte, and start after 1 KB.
      addresses.insert(addresses.end(), {rank << 24 | 0x400, 3 << 24 | 0x400});
    }
  const DeviceArray<uint32_t> got_registers(registers.size()), got_addresses(addresses.size());
  identify<<<dim3(6, 4), 1, 16>>>(got_registers.get(), got_addresses.get());
  report("cluster.special_registers", got_registers.read(), registers);
  report("cluster.own_address_and_mapa", got_addresses.read(), addresses);
}

enum Route { kRemoteLoad, kRemoteStore, kAsyncStore, kBulkCopy };

// Each block hands 32 words to the next one in a ring of four.
__global__ void __cluster_dims__(4, 1, 1) pass_on(Route route, uint32_t* out) {
  __shared__ __align__(16) uint32_t mine[32], inbox[32];
  __shared__ uint64_t state;
  const uint32_t lane = threadIdx.x, next = (blockIdx.x + 1) % 4, barrier = shared_address(&state);
  const uint32_t value = mine[lane] = blockIdx.x << 8 | lane;
  const uint32_t there = in_block(shared_address(&inbox[lane]), next);
  const uint32_t their_barrier = in_block(barrier, next);
  init_for_cluster(barrier, route == kRemoteStore ? 32 : 1);
  if (route == kRemoteLoad) {
    asm volatile("ld.shared::cluster.u32 %0, [%1];"
                 : "=r"(inbox[lane])
                 : "r"(in_block(shared_address(&mine[lane]), (blockIdx.x + 3) % 4))
                 : "memory");
  } else if (route == kRemoteStore) {
    asm volatile(
        "st.shared::cluster.u32 [%0], %1;"
        "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%2];" ::"r"(there),
        "r"(value), "r"(their_barrier)
        : "memory");
  } else {
    if (lane == 0)
      asm volatile(
          "mbarrier.arrive.expect_tx.release.cluster.shared::cluster.b64 _, [%0], 128;" ::"r"(
              their_barrier)
          : "memory");
    if (route == kAsyncStore)
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
              there),
          "r"(value), "r"(their_barrier)
          : "memory");
    else if (lane == 0)
      asm volatile(
          "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 128, "
          "[%2];" ::"r"(there),
          "r"(shared_address(mine)), "r"(their_barrier)
          : "memory");
  }
  if (route != kRemoteLoad) wait_or_trap(barrier, 0);
  out[blockIdx.x * 32 + lane] = inbox[lane];
  cluster_sync();  // a block must outlive every access to its shared memory
}

void ring_case(const char* name, Route route) {
  Words want(4 * 32);
  for (int i = 0; i < 4 * 32; ++i) want[i] = (i / 32 + 3) % 4 << 8 | i % 32;
  const DeviceArray<uint32_t> out(want.size());
  pass_on<<<4, 32>>>(route, out.get());
  report(name, out.read(), want);
}

constexpr int kBoxBytes = 8 * 128;

// Block r sends rows 8r to 8r+7 to the blocks in bits 2r and 2r+1 of `masks`. Data and byte count
// go to the sender's own offsets in each of them.
__global__ void __cluster_dims__(2, 1, 1)
    multicast(const __grid_constant__ CUtensorMap map, const uint8_t* plain, uint32_t masks,
              uint8_t* images) {
  __shared__ __align__(1024) uint8_t shared[kSharedBytes];
  __shared__ uint64_t state;
  const uint32_t rank = blockIdx.x, barrier = shared_address(&state);
  copy_image(shared, images + rank * kSharedBytes);
  init_for_cluster(barrier, 1);
  if (threadIdx.x == 0) {
    arrive_expecting(barrier, __popc(masks >> rank & 5) * kBoxBytes + kSpareBytes);
    const uint16_t mask = masks >> 2 * rank & 3;
    const uint32_t to = shared_address(shared) + rank * kBoxBytes;
    if (mask && plain)
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          " [%0], [%1], %2, [%3], %4;" ::"r"(to),
          "l"(plain + rank * kBoxBytes), "n"(kBoxBytes), "r"(barrier), "h"(mask)
          : "memory");
    else if (mask)
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
          "cluster"
          " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
          "l"(&map), "r"(0), "r"(8 * rank), "r"(barrier), "h"(mask)
          : "memory");
    wait_for_exact_count(barrier);
  }
  __syncthreads();
  wait_or_trap(barrier, 0);
  copy_image(images + rank * kSharedBytes, shared);
  cluster_sync();
}

void multicast_case(bool plain, uint32_t masks) {
  const Tensor t{{64, 13}, {128}, plain ? 0u : 128u};  // the last three rows are out of range
  const Halves global = counting(2 * kBoxBytes, 1);
  const DeviceArray<uint16_t> device_global(global), images(kSharedBytes);
  Halves want = images.read();
  for (int block = 0; block < 2; ++block)
    for (int i = 0; i < 16 * 64; ++i)
      if (masks >> (i / 512 * 2 + block) & 1)
        want[(block * kSharedBytes + t.shared_offset(0, i / 64, 64, i % 64)) / 2] =
            plain || i / 64 < 13 ? global[i] : 0;
  CUtensorMap map;
  CHECK(encode_tiled(&map, t, device_global.get(), {64, 8}));
  multicast<<<2, 128>>>(map, plain ? reinterpret_cast<uint8_t*>(device_global.get()) : nullptr,
                        masks, reinterpret_cast<uint8_t*>(images.get()));
  report(text("multicast.%s.block0_to_%u.block1_to_%u", plain ? "bulk" : "tensor", masks & 3,
              masks >> 2),
         images.read(), want);
}

int main() {
  identity_cases();
  ring_case("cluster.remote_load", kRemoteLoad);
  ring_case("cluster.remote_store_and_arrive", kRemoteStore);
  ring_case("cluster.st_async", kAsyncStore);
  ring_case("cluster.bulk_copy_between_blocks", kBulkCopy);
  for (uint32_t masks : {0b1111, 0b0011, 0b1100, 0b1001, 0b0110})
    for (bool plain : {false, true}) multicast_case(plain, masks);
}

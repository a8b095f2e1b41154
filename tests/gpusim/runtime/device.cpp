// Devices, their limits, and errors.
#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/gpusim/memory/allocations.hpp"
#include "tests/gpusim/runtime/api.hpp"

namespace gpusim {
namespace {

std::mutex lock;
std::array<cudaError_t, kMaxGpus> sticky_errors{};
thread_local cudaError_t last_error = cudaSuccess;
thread_local int chosen_device = 0;
thread_local bool has_chosen = false;
std::array<bool, kMaxGpus> contexts{};

constexpr int kLowestPriority = 0, kHighestPriority = -5;

cudaDeviceProp properties(int device) {
  require_device(device);
  const Architecture& arch = settings().arch;
  cudaDeviceProp p{};
  std::snprintf(p.name, sizeof p.name, "Simulated %s", arch.card);
  p.uuid.bytes[0] = static_cast<char>(p.pciBusID = device + 1);
  p.major = arch.number / 10;
  p.minor = arch.number % 10;
  p.totalGlobalMem = settings().memory_bytes;
  p.totalConstMem = 65536;
  p.multiProcessorCount = arch.multiprocessors;
  p.warpSize = kLanes;
  p.maxThreadsPerBlock = kMaxBlockThreads;
  p.maxThreadsPerMultiProcessor = arch.threads_per_sm;
  p.maxBlocksPerMultiProcessor = arch.blocks_per_sm;
  std::ranges::copy(kMaxBlock, p.maxThreadsDim);
  std::ranges::copy(kMaxGrid, p.maxGridSize);
  p.regsPerBlock = p.regsPerMultiprocessor = kRegistersPerSm;
  p.sharedMemPerBlock = kSharedWithoutOptIn;
  p.sharedMemPerBlockOptin = arch.shared_per_block;
  p.sharedMemPerMultiprocessor = arch.shared_per_sm;
  p.reservedSharedMemPerBlock = kReservedShared;
  p.l2CacheSize = arch.l2_bytes;
  p.unifiedAddressing = p.cooperativeLaunch = p.memoryPoolsSupported = 1;
  p.clusterLaunch = arch.number >= 90 ? 1 : 0;
  return p;
}

int attribute(cudaDeviceAttr which, const cudaDeviceProp& p) {
  const std::map<cudaDeviceAttr, size_t> values{
      {cudaDevAttrComputeCapabilityMajor, p.major},
      {cudaDevAttrComputeCapabilityMinor, p.minor},
      {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
      {cudaDevAttrWarpSize, p.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxBlocksPerMultiprocessor, p.maxBlocksPerMultiProcessor},
      {cudaDevAttrMaxBlockDimX, p.maxThreadsDim[0]},
      {cudaDevAttrMaxBlockDimY, p.maxThreadsDim[1]},
      {cudaDevAttrMaxBlockDimZ, p.maxThreadsDim[2]},
      {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, p.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, p.maxGridSize[2]},
      {cudaDevAttrMaxRegistersPerBlock, p.regsPerBlock},
      {cudaDevAttrMaxRegistersPerMultiprocessor, p.regsPerMultiprocessor},
      {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor},
      {cudaDevAttrReservedSharedMemoryPerBlock, p.reservedSharedMemPerBlock},
      {cudaDevAttrTotalConstantMemory, p.totalConstMem},
      {cudaDevAttrL2CacheSize, p.l2CacheSize},
      {cudaDevAttrUnifiedAddressing, p.unifiedAddressing},
      {cudaDevAttrCooperativeLaunch, p.cooperativeLaunch},
      {cudaDevAttrClusterLaunch, p.clusterLaunch},
      {cudaDevAttrMemoryPoolsSupported, p.memoryPoolsSupported}};
  if (!values.contains(which))
    stop(text("unsupported: cudaDeviceGetAttribute of attribute ", static_cast<int>(which)));
  return static_cast<int>(values.at(which));
}

}  // namespace

cudaError_t call(const std::function<void()>& body) {
  const std::lock_guard held(lock);
  try {
    body();
    return cudaSuccess;
  } catch (const cudaError_t& error) {
    return error == cudaErrorNotReady ? error : last_error = error;
  }
}

void let_others_in() {
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::microseconds(50));
  lock.lock();
}

int current_device() { return chosen_device; }
bool has_chosen_device() { return has_chosen; }
bool has_context(int device) { return contexts[device]; }

void choose_device(int device) {
  chosen_device = device;
  has_chosen = contexts[device] = true;
}

void forget_device() {
  chosen_device = 0;
  has_chosen = false;
}

void require_device(int device) {
  require(device >= 0 && device < settings().gpus, cudaErrorInvalidDevice);
}

void spoil(int device, cudaError_t error) { sticky_errors[device] = error; }
bool is_spoilt(int device) { return sticky_errors[device] != cudaSuccess; }
void require_unspoilt(int device) { require(!is_spoilt(device), sticky_errors[device]); }

}  // namespace gpusim

using namespace gpusim;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t error) {
#define NAME(code) \
  case code: return #code
  switch (error) {
    NAME(cudaSuccess);
    NAME(cudaErrorInvalidValue);
    NAME(cudaErrorMemoryAllocation);
    NAME(cudaErrorInvalidSymbol);
    NAME(cudaErrorInvalidDeviceFunction);
    NAME(cudaErrorInvalidDevice);
    NAME(cudaErrorNoKernelImageForDevice);
    NAME(cudaErrorInvalidResourceHandle);
    NAME(cudaErrorIllegalState);
    NAME(cudaErrorNotReady);
    NAME(cudaErrorLaunchOutOfResources);
    NAME(cudaErrorPeerAccessAlreadyEnabled);
    NAME(cudaErrorIllegalInstruction);
    NAME(cudaErrorMisalignedAddress);
    NAME(cudaErrorLaunchFailure);
    NAME(cudaErrorCooperativeLaunchTooLarge);
    NAME(cudaErrorNotSupported);
    NAME(cudaErrorStreamCaptureUnsupported);
    NAME(cudaErrorStreamCaptureInvalidated);
    NAME(cudaErrorStreamCaptureMerge);
    NAME(cudaErrorStreamCaptureUnmatched);
    NAME(cudaErrorStreamCaptureUnjoined);
    NAME(cudaErrorStreamCaptureIsolation);
    NAME(cudaErrorStreamCaptureImplicit);
    NAME(cudaErrorCapturedEvent);
    NAME(cudaErrorInvalidClusterSize);
    default: return "an error that the simulator never gives";
  }
}

const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaRuntimeGetVersion(int* version) {
  return call([&] { *version = CUDART_VERSION; });
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] { *count = settings().gpus; });
}

cudaError_t cudaGetDevice(int* device) {
  return call([&] { *device = chosen_device; });
}

cudaError_t cudaSetDevice(int device) {
  return call([&] {
    require_device(device);
    choose_device(device);
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  return call([&] { *prop = properties(device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return call([&] { *value = attribute(attr, properties(device)); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = kLowestPriority;
  if (greatest != nullptr) *greatest = kHighestPriority;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return call([&] {
    require_device(device);
    require_device(peer);
    *can = device != peer ? 1 : 0;
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
  return call([&] {
    require_device(peer);
    require(peer != chosen_device, cudaErrorInvalidDevice);
    require(allocations().allow_peer(chosen_device, peer), cudaErrorPeerAccessAlreadyEnabled);
  });
}

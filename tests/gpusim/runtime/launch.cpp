// Launches, and the limits that refuse them.
#include "tests/gpusim/machine/launch.hpp"

#include <algorithm>
#include <utility>

#include "tests/gpusim/machine/report.hpp"
#include "tests/gpusim/runtime/module.hpp"
#include "tests/gpusim/runtime/stream.hpp"
#include "tests/gpusim/runtime/timeline.hpp"

using namespace gpusim;

namespace {

thread_local std::vector<cudaLaunchConfig_t> pushed_configurations;

Dim3 extent(dim3 size) { return {size.x, size.y, size.z}; }

std::optional<Dim3> directive(const Function& function, std::string_view name) {
  const auto& directives = function.kernel->function.directives;
  const auto found = directives.find(name);
  if (found == directives.end()) return std::nullopt;
  return Dim3{found->second[0], found->second[1], found->second[2]};
}

// Each quarter of an SM gives its registers to warps in multiples of 256.
int warps_by_registers(const Function& function) {
  return static_cast<int>(kRegistersPerSm / 4 / round_up(function.registers * kLanes, 256) * 4);
}

int thread_bound(const Function& function) {
  return static_cast<int>(directive(function, ".maxntid").value_or(Dim3{kMaxBlockThreads}).count());
}

int blocks_per_sm(const Function& function, uint64_t threads, uint64_t dynamic_shared) {
  const Architecture& arch = settings().arch;
  const auto warps = static_cast<int>(round_up(threads, kLanes) / kLanes);
  const uint64_t shared =
      round_up(function.kernel->static_shared_bytes + dynamic_shared, 128) + kReservedShared;
  return std::min({arch.blocks_per_sm, arch.threads_per_sm / kLanes / warps,
                   warps_by_registers(function) / warps,
                   static_cast<int>(arch.shared_per_sm / shared)});
}

Dim3 choose_cluster(const Function& function, const cudaLaunchConfig_t& config) {
  const std::optional<Dim3> compiled = directive(function, ".reqnctapercluster");
  Dim3 cluster = compiled.value_or(Dim3{});
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (config.attrs[i].id != cudaLaunchAttributeClusterDimension) continue;
    const auto& asked = config.attrs[i].val.clusterDim;
    cluster = {asked.x, asked.y, asked.z};
  }
  const uint64_t most = settings().arch.number < 90
                            ? 1
                            : kMaxClusterBlocks * (function.allows_large_clusters ? 2 : 1);
  bool fits =
      cluster.count() >= 1 && cluster.count() <= most && cluster == compiled.value_or(cluster);
  for (int axis = 0; axis < 3; ++axis)
    fits = fits && extent(config.gridDim)[axis] % cluster[axis] == 0;
  require(fits, cudaErrorInvalidClusterSize);
  return cluster;
}

Launch plan(const Function& function, const cudaLaunchConfig_t& config, void** arguments) {
  const Kernel& kernel = *function.kernel;
  const Dim3 grid = extent(config.gridDim), block = extent(config.blockDim);
  for (int axis = 0; axis < 3; ++axis)
    require(grid[axis] - 1 < kMaxGrid[axis] && block[axis] - 1 < kMaxBlock[axis]);
  require(block.count() <= static_cast<uint64_t>(thread_bound(function)));
  require(config.dynamicSmemBytes <= static_cast<size_t>(function.max_dynamic_shared));
  const uint64_t resident = uint64_t{1} * settings().arch.multiprocessors *
                            blocks_per_sm(function, block.count(), config.dynamicSmemBytes);
  require(resident > 0, cudaErrorLaunchOutOfResources);
  for (unsigned i = 0; i < config.numAttrs; ++i)
    if (config.attrs[i].id == cudaLaunchAttributeCooperative &&
        config.attrs[i].val.cooperative != 0)
      require(grid.count() <= resident, cudaErrorCooperativeLaunchTooLarge);

  Launch launch{.kernel = &kernel,
                .device = current_device(),
                .grid = grid,
                .block = block,
                .cluster = choose_cluster(function, config),
                .dynamic_shared_bytes = static_cast<uint32_t>(config.dynamicSmemBytes),
                .registers = function.registers,
                .resident_blocks = resident,
                .parameters = std::vector<std::byte>(kernel.parameter_bytes)};
  for (size_t i = 0; i < kernel.parameter_offsets.size(); ++i)
    std::memcpy(&launch.parameters[kernel.parameter_offsets[i]], arguments[i],
                kernel.function.parameters[i].bytes);
  return launch;
}

}  // namespace

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  return call([&] {
    CUstream_st& stream = find_stream(config->stream);
    Function& function = find_function(stub);
    // Kernels are loaded lazily, and loading waits for those that are waiting for a peer.
    if (!std::exchange(function.has_been_launched, true)) queue().finish_waiting(current_device());
    if (stream.device != current_device())
      stop(text("wrong device: a launch on GPU ", current_device(), " is given a stream of GPU ",
                stream.device, "\n  in kernel ", kernel_name(*function.kernel)));
    std::shared_ptr<const Launch> launch;
    try {
      launch = std::make_shared<Launch>(plan(function, *config, arguments));
    } catch (const cudaError_t& error) {
      stream.refuse(error);
    }
    stream.submit(on_timeline(function.kernel->function.name, 0, [launch] {
      spoil(launch->device, static_cast<cudaError_t>(run(*launch)));
    }));
  });
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  const cudaLaunchConfig_t config{grid, block, shared, stream};
  return cudaLaunchKernelExC(&config, stub, arguments);
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return call([&] {
    Function& function = find_function(stub);
    if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
      require(value >= 0 && int64_t{value} + function.kernel->static_shared_bytes <=
                                settings().arch.shared_per_block);
      function.max_dynamic_shared = value;
    } else if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) {
      function.allows_large_clusters = value != 0;
    } else if (attribute != cudaFuncAttributePreferredSharedMemoryCarveout) {
      stop(text("unsupported: cudaFuncSetAttribute of attribute ", static_cast<int>(attribute)));
    }
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  return call([&] {
    const Function& function = find_function(stub);
    *attributes = {.sharedSizeBytes = function.kernel->static_shared_bytes,
                   .localSizeBytes = function.kernel->local_bytes,
                   .maxThreadsPerBlock =
                       std::min(thread_bound(function), warps_by_registers(function) * kLanes),
                   .numRegs = function.registers,
                   .ptxVersion = function.ptx_architecture,
                   .binaryVersion = settings().arch.number,
                   .maxDynamicSharedSizeBytes = function.max_dynamic_shared};
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* stub,
                                                                   int threads, size_t shared,
                                                                   unsigned) {
  return call([&] {
    require(threads > 0);
    *blocks = blocks_per_sm(find_function(stub), threads, shared);
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* stub,
                                                          int threads, size_t shared) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, stub, threads, shared, 0);
}

// What nvcc makes of <<<...>>>.
extern "C" {

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed_configurations.push_back({grid, block, shared, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  const cudaLaunchConfig_t config = pushed_configurations.back();
  pushed_configurations.pop_back();
  *grid = config.gridDim, *block = config.blockDim, *shared = config.dynamicSmemBytes,
  *stream = config.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}

}  // extern "C"

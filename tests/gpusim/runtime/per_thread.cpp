// The twins that --default-stream per-thread calls, in which a null stream is the thread's own.
#include <cuda_runtime_api.h>

namespace {

cudaStream_t own(cudaStream_t stream) { return stream != nullptr ? stream : cudaStreamPerThread; }

}  // namespace

#define TWIN(name, parameters, ...) \
  extern "C" cudaError_t name##_ptsz parameters { return name(__VA_ARGS__); }

TWIN(cudaStreamSynchronize, (cudaStream_t s), own(s))
TWIN(cudaStreamQuery, (cudaStream_t s), own(s))
TWIN(cudaStreamGetDevice, (cudaStream_t s, int* device), own(s), device)
TWIN(cudaStreamWaitEvent, (cudaStream_t s, cudaEvent_t event, unsigned flags), own(s), event, flags)
TWIN(cudaStreamBeginCapture, (cudaStream_t s, cudaStreamCaptureMode mode), own(s), mode)
TWIN(cudaStreamEndCapture, (cudaStream_t s, cudaGraph_t* graph), own(s), graph)
TWIN(cudaStreamIsCapturing, (cudaStream_t s, cudaStreamCaptureStatus* status), own(s), status)
TWIN(cudaEventRecord, (cudaEvent_t event, cudaStream_t s), event, own(s))
TWIN(cudaGraphLaunch, (cudaGraphExec_t graph, cudaStream_t s), graph, own(s))
TWIN(cudaLaunchHostFunc, (cudaStream_t s, cudaHostFn_t function, void* data), own(s), function,
     data)
TWIN(cudaMallocAsync, (void** pointer, size_t bytes, cudaStream_t s), pointer, bytes, own(s))
TWIN(cudaFreeAsync, (void* pointer, cudaStream_t s), pointer, own(s))
TWIN(cudaMemsetAsync, (void* to, int value, size_t bytes, cudaStream_t s), to, value, bytes, own(s))
TWIN(cudaMemcpyAsync,
     (void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t s), to, from,
     bytes, kind, own(s))
TWIN(cudaLaunchKernel,
     (const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t s),
     stub, grid, block, arguments, shared, own(s))

extern "C" {

cudaError_t __cudaLaunchKernel_ptsz(const void* stub, dim3 grid, dim3 block, void** arguments,
                                    size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel_ptsz(stub, grid, block, arguments, shared, stream);
}

cudaError_t cudaLaunchKernelExC_ptsz(const cudaLaunchConfig_t* config, const void* stub,
                                     void** arguments) {
  cudaLaunchConfig_t changed = *config;
  changed.stream = own(config->stream);
  return cudaLaunchKernelExC(&changed, stub, arguments);
}

cudaError_t cudaMemset_ptds(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, cudaStreamPerThread);
}

}  // extern "C"

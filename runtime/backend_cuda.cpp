// GpuBackend over the CUDA runtime.
#include <cuda.h>
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>

#include <cstdio>
#include <map>

#include "runtime/calls_cuda.hpp"

namespace ht {
namespace {

constexpr int kOldestCapability = 80;

auto& planners() {
  static std::map<std::string_view, GpuBackend::AnyFunction> all;
  return all;
}

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "describe the GPU");
  return value;
}

int version_of(void* library, const char* function) {
  if (library == nullptr) return 0;
  return static_cast<int>(reinterpret_cast<size_t (*)()>(find_symbol(library, function))());
}

// Prefers a copy that the process holds.
void* open_library(const char* soname) {
  void* held = dlopen(soname, RTLD_NOW | RTLD_NOLOAD);
  return held != nullptr ? held : dlopen(soname, RTLD_NOW);
}

struct Contexts {
  decltype(&cuCtxGetCurrent) get =
      reinterpret_cast<decltype(get)>(find_driver_function("cuCtxGetCurrent"));
  decltype(&cuCtxSetCurrent) set =
      reinterpret_cast<decltype(set)>(find_driver_function("cuCtxSetCurrent"));
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

[[noreturn]] void explain_absence(cudaError_t error) {
  cudaGetLastError();
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) fail(HT_UNSUPPORTED, kNoDriver);
  if (error == cudaErrorInsufficientDriver)
    fail(HT_UNSUPPORTED, "the NVIDIA driver serves CUDA ", driver / 1000, ".", driver % 1000 / 10,
         ", but this build needs CUDA ", CUDART_VERSION / 1000,
         "; upgrade the driver, or build with an older toolkit");
  fail(HT_UNSUPPORTED, "the NVIDIA driver offers no GPU (", cudaGetErrorString(error),
       "); check nvidia-smi and CUDA_VISIBLE_DEVICES");
}

class Cuda final : public GpuBackend {
 public:
  int count() const override {
    int count = 0;
    if (const cudaError_t error = cudaGetDeviceCount(&count); count == 0) explain_absence(error);
    return count;
  }

  ht_gpu_info describe(int index) const override {
    require_present(index);
    cudaDeviceProp card{};
    check(cudaGetDeviceProperties(&card, index), "describe the GPU");
    ht_gpu_info info{.struct_size = sizeof info,
                     .compute_capability = 10 * card.major + card.minor,
                     .multiprocessors = card.multiProcessorCount,
                     .memory_bytes = static_cast<int64_t>(card.totalGlobalMem)};
    std::snprintf(info.name, sizeof info.name, "%s", card.name);
    check(cudaDriverGetVersion(&info.driver_version), "ask the driver's version");
    check(cudaRuntimeGetVersion(&info.runtime_version), "ask the runtime's version");
    info.cublaslt_version = version_of(cublaslt_library(), "cublasLtGetVersion");
    info.cudnn_version = version_of(cudnn_library(), "cudnnGetVersion");
    info.compiler_version = CUDART_VERSION;
    return info;
  }

  Card require_usable(int index) const override {
    require_present(index);
    const int major = attribute(cudaDevAttrComputeCapabilityMajor, index);
    const int minor = attribute(cudaDevAttrComputeCapabilityMinor, index);
    if (10 * major + minor < kOldestCapability)
      fail(HT_UNSUPPORTED, "cuda:", index, " (", describe(index).name,
           ") is too old: it has compute capability ", major, ".", minor,
           ", but halotile needs 8.0 (Ampere) or later; use another card, or the CPU");
    return {10 * major + minor, attribute(cudaDevAttrMultiProcessorCount, index)};
  }

  void* allocate(ht_device device, size_t bytes) const override {
    const OnGpu on(device.index);
    void* data = nullptr;
    const bool pinned = device.type == HT_DEVICE_CUDA_HOST;
    // A stream may be wrapped while its owner records a graph, which would otherwise forbid this.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cudaError_t error =
        pinned ? cudaHostAlloc(&data, bytes, cudaHostAllocPortable) : cudaMalloc(&data, bytes);
    cudaThreadExchangeStreamCaptureMode(&mode);
    if (error != cudaSuccess)
      check(error,
            concat("allocate ", bytes, pinned ? " pinned" : "", " bytes on cuda:", device.index)
                .c_str());
    return data;
  }

  void release(ht_device device, void* data) const override {
    const OnGpu on(device.index);
    check(device.type == HT_DEVICE_CUDA_HOST ? cudaFreeHost(data) : cudaFree(data), "free memory");
  }

  void copy(const Gpu& gpu, void* to, const void* from, size_t bytes) const override {
    const OnGpu on(gpu.index);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(gpu)), "queue a copy");
  }

  void clear(const Gpu& gpu, void* data, size_t bytes) const override {
    const OnGpu on(gpu.index);
    check(cudaMemsetAsync(data, 0, bytes, stream_of(gpu)), "clear memory");
  }

  Handle make_stream(int index) const override {
    const OnGpu on(index);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    return {stream, cudaStreamDestroy};
  }

  Handle record(const Gpu& gpu, Timing timing) const override {
    const OnGpu on(gpu.index);
    cudaEvent_t event = nullptr;
    const unsigned flags = timing == Timing::noted ? cudaEventDefault : cudaEventDisableTiming;
    check(cudaEventCreateWithFlags(&event, flags), "create an event");
    Handle owned(event, cudaEventDestroy);
    check(cudaEventRecord(event, stream_of(gpu)), "record an event");
    return owned;
  }

  double seconds_between(void* first, void* second) const override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, static_cast<cudaEvent_t>(first),
                               static_cast<cudaEvent_t>(second)),
          "read an event's time");
    return milliseconds / 1e3;
  }

  void wait(const Gpu& gpu, void* event) const override {
    const OnGpu on(gpu.index);
    check(cudaStreamWaitEvent(stream_of(gpu), static_cast<cudaEvent_t>(event), 0),
          "wait for an event");
  }

  // Work that has failed is over, too.
  bool is_done(void* event) const override {
    return cudaEventQuery(static_cast<cudaEvent_t>(event)) != cudaErrorNotReady;
  }

  void sync(void* event) const override {
    check(cudaEventSynchronize(static_cast<cudaEvent_t>(event)), "finish the GPU's work");
  }

  bool is_capturing(const Gpu& gpu) const override {
    const OnGpu on(gpu.index);
    cudaStreamCaptureStatus status{};
    check(cudaStreamIsCapturing(stream_of(gpu), &status), "query the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  // Relaxed, so that the caller may allocate meanwhile.
  void begin_capture(const Gpu& gpu) const override {
    const OnGpu on(gpu.index);
    check(cudaStreamBeginCapture(stream_of(gpu), cudaStreamCaptureModeRelaxed), "begin a graph");
  }

  Handle end_capture(const Gpu& gpu) const override {
    const OnGpu on(gpu.index);
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(stream_of(gpu), &graph), "end the graph");
    const Handle owned(graph, cudaGraphDestroy);
    cudaGraphExec_t replay = nullptr;
    check(cudaGraphInstantiate(&replay, graph, 0), "instantiate the graph");
    return {replay, cudaGraphExecDestroy};
  }

  void replay(const Gpu& gpu, void* graph) const override {
    const OnGpu on(gpu.index);
    check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), stream_of(gpu)), "launch the graph");
  }

  void push_range(const char* name) const override { nvtxRangePushA(name); }
  void pop_range() const override { nvtxRangePop(); }

  AnyFunction planner(std::string_view op) const override {
    const auto found = planners().find(op);
    if (found == planners().end())
      fail(HT_UNSUPPORTED, op, " has no GPU kernel; run it on the CPU");
    return found->second;
  }

 private:
  void require_present(int index) const {
    if (const int gpus = count(); index < 0 || index >= gpus)
      refuse("device is cuda:", index, ", but this machine's GPUs are numbered from 0 to ",
             gpus - 1);
  }
};

}  // namespace

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the caller's next check would find it
  fail(error == cudaErrorMemoryAllocation ? HT_OUT_OF_MEMORY : HT_SYSTEM, "could not ", action,
       ": ", cudaGetErrorString(error));
}

OnGpu::OnGpu(int index) : index_(index), callers_(index) {
  check(cudaGetDevice(&callers_), "find the current GPU");
  if (callers_ == index) return;
  CUcontext context = nullptr;
  contexts().get(&context);
  caller_had_context_ = context != nullptr;
  check(cudaSetDevice(index), "choose the GPU");
}

// A thread that never chose a GPU counts as on GPU 0. Choosing that one would make a context there,
// which takes some hundred megabytes of another rank's card.
OnGpu::~OnGpu() {  // NOLINT(bugprone-exception-escape): the constructor has made contexts()
  if (!caller_had_context_)
    contexts().set(nullptr);
  else if (callers_ != index_)
    cudaSetDevice(callers_);
}

void* find_driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "reach the driver");
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "reach the driver");
#endif
  if (function == nullptr) fail(HT_UNSUPPORTED, "the NVIDIA driver lacks ", name, "; upgrade it");
  return function;
}

bool offer_planner(std::string_view op, GpuBackend::AnyFunction planner) {
  planners()[op] = planner;
  return true;
}

void* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) fail(HT_UNSUPPORTED, "NVIDIA's library lacks ", name, "; upgrade it");
  return symbol;
}

void* cudnn_library() {
  static void* const library = HT_HAS_CUDNN ? open_library("libcudnn.so.9") : nullptr;
  return library;
}

void* nccl_library() {
  static void* const library = open_library("libnccl.so.2");
  return library;
}

void* cublaslt_library() {
  static void* const library =
      open_library(concat("libcublasLt.so.", CUDART_VERSION / 1000).c_str());
  return library;
}

}  // namespace ht

const ht::GpuBackend* ht_cuda_backend(const char* version) {
  static const ht::Cuda backend;
  return std::string_view(version) == HT_VERSION ? &backend : nullptr;
}

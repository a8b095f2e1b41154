// What all host code of the CUDA backend shares.
#pragma once

#include <cuda_runtime_api.h>

#include "runtime/error.hpp"
#include "runtime/gpu.hpp"

namespace ht {

// Reports a failure as "could not <action>: <reason>".
void check(cudaError_t error, const char* action);

// Makes a GPU current, and puts the caller's back afterwards.
class OnGpu {
 public:
  explicit OnGpu(int index);
  ~OnGpu();
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;

 private:
  int index_, callers_;
  bool caller_had_context_ = true;
};

inline cudaStream_t stream_of(const Gpu& gpu) { return static_cast<cudaStream_t>(gpu.stream); }

// Returns true, so that it can initialise a static.
bool offer_planner(std::string_view op, GpuBackend::AnyFunction planner);

// These are null if the library is absent.
void* cublaslt_library();
void* cudnn_library();
void* nccl_library();

void* find_symbol(void* library, const char* name);

// By way of the runtime, so that we need not link the driver.
void* find_driver_function(const char* name);

// Looks a function up once.
#define HT_LIBRARY_FUNCTION(library, name)                                \
  [] {                                                                    \
    static auto* const function =                                         \
        reinterpret_cast<decltype(name)*>(find_symbol(library(), #name)); \
    return function;                                                      \
  }()

}  // namespace ht

#include "runtime/gpu.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>

#include "runtime/error.hpp"

namespace ht {
namespace {

const GpuBackend* load() {
  const std::string path = path_beside_library("libhalotile_cuda.so");
  if (access(path.c_str(), F_OK) != 0) {
    // Without a driver, building the backend would not help.
    if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) fail(HT_UNSUPPORTED, kNoDriver);
    fail(HT_UNSUPPORTED, "the CUDA backend, ", path,
         ", is not there; run make where CUDA 12 or 13's nvcc is on the PATH");
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    fail(HT_UNSUPPORTED, "the CUDA backend does not load: ", dlerror(),
         "; put the CUDA runtime's folder in LD_LIBRARY_PATH");
  const auto entry =
      reinterpret_cast<decltype(&ht_cuda_backend)>(dlsym(library, "ht_cuda_backend"));
  const GpuBackend* backend = entry != nullptr ? entry(HT_VERSION) : nullptr;
  if (backend == nullptr)
    fail(HT_UNSUPPORTED, path,
         " is not from halotile " HT_VERSION "; install both libraries again");
  return backend;
}

}  // namespace

std::string path_beside_library(const char* file) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load), &self);
  std::string path = self.dli_fname != nullptr ? self.dli_fname : "";
  return path.replace(path.rfind('/') + 1, std::string::npos, file);
}

const GpuBackend& gpu_backend() {
  // Loading twice is harmless. ThreadSanitizer hangs where a static's initialiser throws.
  static std::atomic<const GpuBackend*> backend = nullptr;
  if (backend == nullptr) backend = load();
  return *backend;
}

}  // namespace ht

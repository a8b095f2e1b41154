#include <nvtx3/nvToolsExt.h>

#include <cmath>
#include <cstdlib>

#include "kernels/cuda/work.hpp"

namespace ht::cuda {
namespace {

// Every tool that reads NVTX attaches by this variable. Without one, no text is made.
bool is_profiled() {
  static const bool kFound = std::getenv("NVTX_INJECTION64_PATH") != nullptr;
  return kFound;
}

}  // namespace

int64_t bytes_held(const View& view) {
  int64_t bytes = view ? size_of(view.dtype) : 0;
  for (int dim = 0; dim < view.rank; ++dim)
    bytes *= view.strides[dim] == 0 ? std::min<int64_t>(view.shape[dim], 1) : view.shape[dim];
  return bytes;
}

int64_t bytes_held(std::initializer_list<View> views) {
  int64_t bytes = 0;
  for (const View& view : views) bytes += bytes_held(view);
  return bytes;
}

Work::Work(const Launcher& on, const char* kind, int64_t bytes, double multiply_adds, Sizes sizes)
    : is_open_(!on.rehearses() && is_profiled()) {
  if (!is_open_) return;
  std::string text =
      concat("work: ", kind, " bytes=", bytes, " multiply_adds=", std::llround(multiply_adds));
  for (const auto& [name, size] : sizes) text += concat(" ", name, "=", size);
  nvtxRangePushA(text.c_str());
}

Work::~Work() {
  if (is_open_) nvtxRangePop();
}

}  // namespace ht::cuda

// What every entry point of the stand-in runtime shares.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "tests/gpusim/base/fault.hpp"
#include "tests/gpusim/base/settings.hpp"

namespace gpusim {

// Runs `body` under the runtime's lock. It fails by throwing a cudaError_t.
cudaError_t call(const std::function<void()>& body);

inline void require(bool holds, cudaError_t otherwise = cudaErrorInvalidValue) {
  if (!holds) throw cudaError_t{otherwise};
}

int current_device();
void require_device(int device);

// After a kernel has failed, all work on its device does.
void spoil(int device, cudaError_t error);
bool is_spoilt(int device);
void require_unspoilt(int device);

}  // namespace gpusim

// What every entry point of the stand-in runtime shares.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "tests/gpusim/base/fault.hpp"
#include "tests/gpusim/base/settings.hpp"

namespace gpusim {

// Runs `body` under the runtime's lock. It fails by throwing a cudaError_t.
cudaError_t call(const std::function<void()>& body);

// From inside such a body: gives up the lock for a moment.
void let_others_in();

inline void require(bool holds, cudaError_t otherwise = cudaErrorInvalidValue) {
  if (!holds) throw cudaError_t{otherwise};
}

int current_device();
void require_device(int device);

// A thread that has chosen no GPU counts as on GPU 0. Choosing one, or allocating, makes a context.
bool has_chosen_device();
void choose_device(int device);
void forget_device();
bool has_context(int device);

// After a kernel has failed, all work on its device does.
void spoil(int device, cudaError_t error);
bool is_spoilt(int device);
void require_unspoilt(int device);

}  // namespace gpusim

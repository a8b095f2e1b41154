#pragma once

#include <nccl.h>

#include "tests/gpusim/runtime/nccl_kernel.hpp"
#include "tests/gpusim/runtime/stream.hpp"

struct ncclComm {
  int rank, size, device;
  bool blocks;
  // Its kernels may outlive it.
  struct Link {
    gpusim::Wires wires;
    bool is_aborted = false;
    ncclResult_t error = ncclSuccess;  // stays
  };
  std::shared_ptr<Link> link;
  // What a thread of the real one would be doing. True once it is done.
  std::function<bool()> in_progress;
  int polls = 0;
  std::shared_ptr<gpusim::Work> last;
};

namespace gpusim {

// Adds the call that `describe` gives to the open group, or runs it as a group of its own.
// `describe` may throw an ncclResult_t.
ncclResult_t issue(ncclComm_t comm, cudaStream_t stream,
                   const std::function<NcclKernel::Operation(const ncclComm&)>& describe);

}  // namespace gpusim

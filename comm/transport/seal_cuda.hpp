// How a GPU finds out for itself whether a call went well. NCCL cannot say: it reports success over
// wrong data when calls differ, and when it is aborted.
//
// After a call's data, its ranks exchange stamps. A rank that has failed by then sends a wrong one,
// so whatever it may have sent before is never taken as good. Failure is for ever.
#pragma once

#include "comm/transport/transport.hpp"

namespace ht::cuda {

struct Seal {
  Board* board;
  // On the device: a word for each rank, a word from each, and one that is not 0 after a failure.
  uint64_t *outgoing, *incoming, *failed;

  // Each queues a kernel or a few.
  void mark_started(const Turn& turn) const;
  void write_stamps(const Turn& turn) const;
  void check_stamps(const Turn& turn) const;
  void poison_if_failed(const Turn& turn) const;
};

}  // namespace ht::cuda

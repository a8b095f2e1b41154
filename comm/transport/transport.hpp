// What moves a call's bytes. All collectives are built on its one exchange. Ranks here are the
// job's, so one transport serves every group.
#pragma once

#include "comm/control/lifeline.hpp"
#include "comm/control/progress.hpp"
#include "comm/transport/split.hpp"
#include "halotile/collectives.h"
#include "runtime/gpu.hpp"

namespace ht {

struct Parcel {
  int peer;
  Bytes bytes;  // never empty
};

// Parcels between two ranks match in order.
struct Traffic {
  std::vector<Parcel> sends, receives;
};

// A digest of all that two ranks must agree on in a call. It travels with the data, so that no
// result is taken as good before the hub has compared the calls.
struct Stamp {
  int peer;
  uint64_t out, in;
};

// One call.
struct Turn {
  uint64_t serial;
  std::vector<Stamp> stamps;   // for each rank that it involves, even with nothing to send
  std::vector<Bytes> outputs;  // which a GPU poisons if it fails
  const Gpu* gpu;
};

inline Error wrong_stamp(int rank, int peer) {
  return {HT_RANK_MISMATCH, concat("rank ", rank, " and rank ", peer, " made different calls")};
}

// On the CPU a method waits, and on a GPU it queues. Each throws the job's failure.
class Transport {
 public:
  virtual ~Transport() = default;
  virtual const char* name() const = 0;

  // A call has at least one exchange, or one of the library's own collectives, between these.
  virtual void begin(const Turn&) {}
  virtual void end(const Turn&) {}
  virtual void exchange(const Turn& turn, const Traffic& traffic, bool is_first) = 0;

  // Collectives over the whole job, if the library underneath has better ones than exchanges.
  virtual bool try_gather(const Turn&, std::span<const Split>) { return false; }
  virtual bool try_inexact_reduce(const Turn&, std::span<const Split>, ht_reduction,
                                  bool /*to_all*/) {
    return false;
  }
};

// Pinned memory, through which a GPU and the host's watchdog tell each other how calls go. A
// fault's position is the peer whose stamp was wrong.
struct Board {
  Fault fault;
  Progress progress;
  uint64_t has_failed;  // set by the host before it aborts NCCL
};

// The factories in other libraries. Each is collective, and ends with the ranks connected.
using MakeGloo = Transport*(Lifeline& lifeline);
using MakeNccl = Transport*(Lifeline& lifeline, const Gpu& gpu, Board& board);
constexpr std::string_view kMakeNccl = "nccl";  // among the CUDA backend's planners

}  // namespace ht

// libhalotile_gloo.so's one exported symbol. Null unless `version` is its own.
HT_API ht::MakeGloo* ht_gloo_transport(const char* version);

// A Stream's and a Marker's GPU side.
#pragma once

#include <mutex>
#include <set>

#include "runtime/gpu.hpp"

namespace ht {

// Those of a stream, and of all that it has waited for.
using Faults = std::set<std::shared_ptr<Fault>>;

struct GpuMarker {
  GpuBackend::Handle event;      // null inside a graph
  std::shared_ptr<Fault> owner;  // tells the stream that recorded it
  Faults faults;

  bool done() const;
  void sync() const;
};

struct GpuGraph {
  GpuBackend::Handle replay;
  std::shared_ptr<Fault> owner;
};

class GpuQueue {
 public:
  GpuQueue(const ht_stream_desc& desc, const Tuning& tuning);

  const Gpu& gpu() const { return gpu_; }
  GpuMarker record(Timing timing);
  void wait(const GpuMarker& marker);
  // Later syncs report this fault too.
  void depend_on(std::shared_ptr<Fault> fault);

  void begin_graph() const;
  GpuGraph end_graph() const;
  void launch(const GpuGraph& graph) const;

 private:
  GpuBackend::Handle own_stream_;
  std::shared_ptr<Fault> fault_;
  Gpu gpu_;
  std::mutex mutex_;
  Faults faults_;
};

}  // namespace ht

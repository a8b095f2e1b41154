#include "runtime/gpu_queue.hpp"

#include "runtime/memory.hpp"

namespace ht {
namespace {

void* event_of(const GpuMarker& marker) {
  if (!marker.event)
    refuse("the stream was recording a graph at that point, so there is nothing to wait for; ",
           "call ht_graph_end first");
  return marker.event.get();
}

std::shared_ptr<Fault> make_fault(int index) {
  const ht_device pinned{HT_DEVICE_CUDA_HOST, index};
  return {new (allocate(pinned, sizeof(Fault))) Fault{},
          [pinned](Fault* fault) { release_quietly(pinned, fault); }};
}

}  // namespace

bool GpuMarker::done() const { return gpu_backend().is_done(event_of(*this)); }

void GpuMarker::sync() const {
  gpu_backend().sync(event_of(*this));
  for (const auto& fault : faults)
    if (fault->kind != Fault::kNone) fault->report();
}

GpuQueue::GpuQueue(const ht_stream_desc& desc, const Tuning& tuning)
    : own_stream_(desc.cuda_stream == nullptr ? gpu_backend().make_stream(desc.device.index)
                                              : nullptr),
      fault_(make_fault(desc.device.index)),
      gpu_{gpu_backend().require_usable(desc.device.index),
           desc.device.index,
           own_stream_ ? own_stream_.get() : desc.cuda_stream,
           fault_.get(),
           desc.tf32 != 0,
           &tuning},
      faults_{fault_} {}

GpuMarker GpuQueue::record(Timing timing) {
  const GpuBackend& backend = gpu_backend();
  const std::lock_guard lock(mutex_);
  return {backend.is_capturing(gpu_) ? nullptr : backend.record(gpu_, timing), fault_, faults_};
}

void GpuQueue::wait(const GpuMarker& marker) {
  if (marker.owner == fault_) return;
  if (gpu_backend().is_capturing(gpu_))
    refuse("the stream is recording a graph, so it cannot wait for another; wait before ",
           "ht_graph_begin");
  gpu_backend().wait(gpu_, event_of(marker));
  const std::lock_guard lock(mutex_);
  faults_.insert(marker.faults.begin(), marker.faults.end());
}

void GpuQueue::depend_on(std::shared_ptr<Fault> fault) {
  const std::lock_guard lock(mutex_);
  faults_.insert(std::move(fault));
}

void GpuQueue::begin_graph() const {
  if (gpu_backend().is_capturing(gpu_))
    refuse("the stream is already recording a graph; call ht_graph_end first");
  gpu_backend().begin_capture(gpu_);
}

GpuGraph GpuQueue::end_graph() const {
  if (!gpu_backend().is_capturing(gpu_))
    refuse("the stream is not recording a graph; call ht_graph_begin first");
  return {gpu_backend().end_capture(gpu_), fault_};
}

void GpuQueue::launch(const GpuGraph& graph) const {
  if (graph.owner != fault_) refuse("another stream recorded the graph; launch it on that one");
  gpu_backend().replay(gpu_, graph.replay.get());
}

}  // namespace ht

// Streams: queues of work, ordered among themselves only by markers. On the CPU each has a thread.
#pragma once

#include <functional>
#include <memory>

#include "halotile/stream.h"
#include "runtime/cpu.hpp"
#include "runtime/gpu_queue.hpp"

namespace ht {

// A point in a stream's work. Copies refer to the same point; a default one has been passed.
class Marker {
 public:
  bool done() const;
  bool is_on_gpu() const { return gpu_ != nullptr; }
  // Blocks the caller, then throws the failure of the work before the marker, if any.
  void sync() const;
  // Blocks likewise, for destructors.
  void sync_quietly() const noexcept;
  // Syncs both.
  double seconds_since(const Marker& earlier) const;

  struct State;

 private:
  friend class Stream;
  std::shared_ptr<State> state_;
  std::shared_ptr<const GpuMarker> gpu_;
  ht_device timed_on_{};  // no device, unless it notes its time
};

class Stream {
 public:
  explicit Stream(const ht_stream_desc& desc);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  // With every default filled in.
  const ht_stream_desc& desc() const { return desc_; }
  ht_device device() const { return desc_.device; }
  Cpu cpu() const { return {static_cast<Isa>(desc_.isa), desc_.threads, team_.get()}; }
  bool is_gpu() const { return gpu_queue_ != nullptr; }
  const Gpu& gpu() const { return gpu_queue_->gpu(); }
  Tuning& tuning() { return tuning_; }
  const Tuning& tuning() const { return tuning_; }
  // Refuses a CPU stream.
  const GpuQueue& graphs() const;

  // On an immediate stream `work` is called at once. So it is on a GPU, where it queues the
  // kernels.
  void launch(std::function<void()> work);
  void clear(std::byte* data, size_t bytes);
  // On a GPU, either may be on the host.
  void copy(std::byte* to, const std::byte* from, size_t bytes);
  // For work that waits on other ranks, and so must not hold up this rank's other streams.
  void launch_blocking(std::function<void()> work);

  Marker record(Timing timing = Timing::none);
  void wait(const Marker& marker);
  // Waits for the work so far, and ignores its failure: for destructors.
  void sync_quietly() noexcept;
  void depend_on(std::shared_ptr<Fault> fault) { gpu_queue_->depend_on(std::move(fault)); }

  class Queue;

 private:
  ht_stream_desc desc_;
  Tuning tuning_;
  std::unique_ptr<Team> team_;
  std::unique_ptr<Queue> queue_;
  std::unique_ptr<GpuQueue> gpu_queue_;
};

}  // namespace ht

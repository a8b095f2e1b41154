// Streams: queues of work with a thread each, ordered among themselves only by markers.
#pragma once

#include <functional>
#include <memory>

#include "halotile/stream.h"
#include "runtime/cpu.hpp"

namespace ht {

// A point in a stream's work. Copies refer to the same point; a default one has been passed.
class Marker {
 public:
  bool done() const;
  // Blocks the caller, then throws the failure of the work before the marker, if any.
  void sync() const;
  // Blocks likewise, for destructors.
  void sync_quietly() const noexcept;

  struct State;

 private:
  friend class Stream;
  std::shared_ptr<State> state_;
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

  void launch(std::function<void()> work);
  // For work that waits on other ranks, and so must not hold up this rank's other streams.
  void launch_blocking(std::function<void()> work);

  Marker record();
  void wait(const Marker& marker);

  class Queue;

 private:
  ht_stream_desc desc_;
  std::unique_ptr<Team> team_;
  std::unique_ptr<Queue> queue_;
};

}  // namespace ht

// This rank's calls, and how far its streams have come in them. A call only adds a line here; the
// control thread takes the news to the hub in batches.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>

#include "comm/control/call.hpp"
#include "comm/control/progress.hpp"

namespace ht {

class Journal {
 public:
  // Returns the call's serial number, from 1.
  uint64_t add(std::vector<Meeting> meetings);
  void mark(std::string_view place);
  void declare(std::string_view long_work);

  Progress& on_cpu() { return on_cpu_; }
  void follow_gpu(std::shared_ptr<const Progress> progress);

  struct State {
    uint64_t finished = 0;
    std::string long_work, place;
    bool operator==(const State&) const = default;
  };
  // Passes on the calls that have started since last time.
  State report(const std::function<void(const Call&)>& tell);
  // The latest call, if there have been more than `count`.
  std::optional<Call> call_beyond(uint64_t count) const;
  bool has_unfinished_call() const;
  // The number of calls made, and the place last marked.
  std::pair<uint64_t, std::string> position() const;

  std::string history(int job_size, bool failed) const;

 private:
  using Clock = std::chrono::steady_clock;
  struct Entry {
    Call call;
    Clock::time_point made;
  };

  uint64_t furthest(uint64_t Progress::*count) const;
  uint64_t added() const { return dropped_ + entries_.size(); }

  mutable std::mutex mutex_;
  std::deque<Entry> entries_;
  uint64_t dropped_ = 0, reported_ = 0;
  std::string long_work_, place_;
  Progress on_cpu_;
  std::shared_ptr<const Progress> on_gpu_;
};

}  // namespace ht

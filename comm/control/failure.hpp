#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "runtime/error.hpp"

namespace ht {

// A transport only sees that something is wrong. The hub knows what, and has this long to say.
constexpr auto kVerdictWait = std::chrono::seconds(5);

// Made beforehand, since copying it takes no memory.
inline const Error kOutOfMemory(HT_OUT_OF_MEMORY, "host memory is exhausted");

// The first thing that went wrong in a job, as this rank knows it.
class Failure {
 public:
  // False if it is not the first.
  bool set(const Error& error) {
    const std::lock_guard lock(mutex_);
    if (error_) return false;
    error_ = error;
    is_set_ = true;
    changed_.notify_all();
    return true;
  }

  bool is_set() const { return is_set_; }

  void throw_if_set() const {
    if (is_set_) fail(error_.value().status(), error_.value().what());
  }

  void wait_for(std::chrono::milliseconds limit) const {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, limit, [this] { return is_set(); });
  }

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::optional<Error> error_;
  std::atomic<bool> is_set_ = false;
};

}  // namespace ht

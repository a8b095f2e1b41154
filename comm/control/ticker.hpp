#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "runtime/thread.hpp"

namespace ht {

// How often the background threads look around, and so how stale their news may be.
constexpr auto kTick = std::chrono::milliseconds(50);

// Calls a function on a thread of its own: at every tick, and once more at the end.
class Ticker {
 public:
  Ticker(const char* name, std::function<void()> work)
      : thread_(start_thread(name, [this, work = std::move(work)] {
          for (bool last = false; !last; work()) {
            std::unique_lock lock(mutex_);
            last = stop_requested_.wait_for(lock, kTick, [this] { return stopping_; });
          }
        })) {}
  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;

  ~Ticker() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    stop_requested_.notify_all();
    thread_.join();
  }

 private:
  std::mutex mutex_;
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace ht

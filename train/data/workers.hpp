// Threads that decode pictures. They must all have ended before the process forks.
#pragma once

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <thread>
#include <vector>

namespace train {

class Workers {
 public:
  explicit Workers(int count) {
    for (int index = 0; index < count; ++index)
      threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
  }

  // Work that has not started when the workers go is dropped.
  template <class Work>
  auto submit(Work work) {
    auto task = std::make_shared<std::packaged_task<decltype(work())()>>(std::move(work));
    auto result = task->get_future();
    const std::lock_guard lock(mutex_);
    waiting_.emplace_back([task] { (*task)(); });
    has_work_.notify_one();
    return result;
  }

 private:
  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (has_work_.wait(lock, stop, [this] { return !waiting_.empty(); }) &&
           !stop.stop_requested()) {
      const std::function<void()> work = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      work();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::deque<std::function<void()>> waiting_;
  std::vector<std::jthread> threads_;
};

// For each of `ranks` processes that share this one's processors.
inline int workers_for(int ranks) {
  constexpr int kMost = 16;
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0
             ? std::clamp(CPU_COUNT(&allowed) / ranks, 1, kMost)
             : 1;
}

}  // namespace train

// The threads that share a stream's parallel loops.
//
// Unlike OpenMP's, a loop ends when its tasks are done, not when every thread has turned up. So a
// helper that the system has set aside, because ranks or other programs share its core, holds
// nobody up.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "halotile/stream.h"

namespace ht {

class Team {
 public:
  using Lender = decltype(ht_stream_desc::run_in_parallel);

  // The caller of `run` is thread 0, so this starts one thread fewer; with a lender, none.
  Team(int threads, Lender lender);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  struct Loop {
    int64_t tasks;
    const void* body;
    void (*call)(const void* body, int64_t task, int thread);
  };
  // For one caller at a time.
  void run(const Loop& loop);

 private:
  void help(int thread);
  void take_tasks(int thread);
  void dismiss();
  void run_on_lent_threads(const Loop& loop) const;

  int threads_;
  Lender lender_;
  Loop loop_{};
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  std::atomic<int64_t> unfinished_{0};
  // Counts of loops, which threads sleep on.
  alignas(64) std::atomic<int32_t> started_{0};
  std::atomic<int32_t> finished_{0};
  std::atomic<bool> dismissed_{false};
  std::vector<std::thread> helpers_;
};

}  // namespace ht

#include "runtime/team.hpp"

#include <chrono>

#include "runtime/thread.hpp"

namespace ht {
namespace {

// Stays awake across the short gaps between kernels, in which a sleep would cost more than it
// saves, but lets any other thread that wants the core have it.
void await_change(const std::atomic<int32_t>& count, int32_t seen) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point bedtime = Clock::now() + std::chrono::microseconds(300);
  while (count == seen && Clock::now() < bedtime) std::this_thread::yield();
  count.wait(seen);
}

}  // namespace

Team::Team(int threads, Lender lender) : threads_(threads), lender_(lender) {
  if (lender != nullptr) return;
  try {
    helpers_.reserve(threads - 1);
    for (int thread = 1; thread < threads; ++thread)
      helpers_.push_back(start_thread("ht-helper", [this, thread] { help(thread); }));
  } catch (...) {
    dismiss();
    throw;
  }
}

Team::~Team() { dismiss(); }

void Team::dismiss() {
  dismissed_ = true;
  ++started_;
  started_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Team::run(const Loop& loop) {
  if (lender_ != nullptr) return run_on_lent_threads(loop);
  const int32_t finished_before = finished_;
  loop_ = loop;
  unfinished_ = loop.tasks;
  unclaimed_ = loop.tasks;
  ++started_;
  started_.notify_all();
  take_tasks(0);
  await_change(finished_, finished_before);
}

void Team::run_on_lent_threads(const Loop& loop) const {
  struct Shared {
    const Loop& loop;
    std::atomic<int> arrived{0};
    std::atomic<int64_t> claimed{0};
  } shared{loop};
  const auto work = [](void* data) {
    auto& [loop, arrived, claimed] = *static_cast<Shared*>(data);
    const int thread = arrived++;
    for (int64_t task = claimed++; task < loop.tasks; task = claimed++)
      loop.call(loop.body, task, thread);
  };
  lender_(work, &shared, threads_, 0);
}

void Team::help(int thread) {
  for (int32_t seen = started_; !dismissed_; seen = started_) {
    take_tasks(thread);
    await_change(started_, seen);
  }
}

void Team::take_tasks(int thread) {
  for (int64_t left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    // Only now may loop_ be read: it cannot change until the claimed task is finished.
    loop_.call(loop_.body, loop_.tasks - left, thread);
    if (--unfinished_ == 0) {
      ++finished_;
      finished_.notify_one();
    }
    left = unclaimed_;
  }
}

}  // namespace ht

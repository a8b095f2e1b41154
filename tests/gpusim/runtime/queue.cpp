#include "tests/gpusim/runtime/queue.hpp"

#include <algorithm>
#include <utility>

#include "tests/gpusim/runtime/api.hpp"

namespace gpusim {

constexpr int kStepsAPoll = 16;

Queue::Queue() : pending_(settings().gpus), random_(settings().seed) {}

std::shared_ptr<Work> Queue::submit(int device, uint64_t lane, Action action, const Works& after) {
  auto work = std::make_shared<Work>(Work{std::move(action), device, ++submitted_, lane});
  for (const auto& earlier : after) {
    if (!earlier || earlier->done) continue;
    earlier->waiters.push_back(work);
    ++work->awaited;
  }
  if (work->awaited == 0) ready_.push_back(work);
  ++pending_[device];
  return work;
}

void Queue::make_waiting(const std::shared_ptr<Work>& work, std::function<bool()> advance) {
  work->advance = std::move(advance);
  waiting_.push_back(work);
}

void Queue::complete(Work& work) {
  work.done = true;
  --pending_[work.device];
  for (const auto& waiter : std::exchange(work.waiters, {}))
    if (--waiter->awaited == 0) ready_.push_back(waiter);
}

void Queue::run_while(const std::function<bool()>& unfinished, bool may_wait) {
  const uint64_t draw = random_() | 1;
  const auto priority = [&](const std::shared_ptr<Work>& work) {
    return settings().seed == 0 ? work->serial : (work->lane * 0x9e3779b97f4a7c15 ^ draw) * draw;
  };
  while (unfinished()) {
    if (ready_.empty()) {
      if (running_.empty()) return;
      for (const auto& work : running_)
        if (work->advance()) complete(*work);
      const auto is_done = [](const auto& work) { return work->done; };
      std::erase_if(waiting_, is_done);
      if (std::erase_if(running_, is_done) > 0) continue;
      if (!may_wait) return;
      let_others_in();
      continue;
    }
    std::swap(*std::ranges::max_element(ready_, {}, priority), ready_.back());
    const std::shared_ptr<Work> work = std::move(ready_.back());
    ready_.pop_back();
    const Action action = std::exchange(work->action, nullptr);
    if (action && !is_spoilt(work->device)) action();
    work->advance ? running_.push_back(work) : complete(*work);
  }
}

// By value, since another thread may replace the caller's meanwhile.
void Queue::finish(std::shared_ptr<Work> work) {
  run_while([work = std::move(work)] { return work && !work->done; });
}

void Queue::finish_device(int device) {
  run_while([&] { return pending_[device] != 0; });
}

void Queue::finish_all() {
  run_while([] { return true; });
}

void Queue::finish_waiting(int device) {
  const auto is_here = [device](const auto& work) { return work->device == device; };
  if (std::ranges::any_of(waiting_, is_here))
    run_while([&] { return std::ranges::any_of(waiting_, is_here); });
}

void Queue::drain() {
  run_while([] { return true; }, false);
}

bool Queue::is_done(const std::shared_ptr<Work>& work) {
  if (!work || work->done) return true;
  run_while([steps = kStepsAPoll, &work]() mutable { return steps-- > 0 && !work->done; }, false);
  return false;
}

void Queue::nudge() {
  run_while([steps = kStepsAPoll]() mutable { return steps-- > 0; }, false);
}

Queue& queue() {
  static auto* const all = new Queue;  // outlives exit handlers
  return *all;
}

}  // namespace gpusim

#include "tests/gpusim/runtime/queue.hpp"

#include <algorithm>
#include <utility>

#include "tests/gpusim/runtime/api.hpp"

namespace gpusim {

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

void Queue::run_while(const std::function<bool()>& unfinished) {
  const uint64_t draw = random_() | 1;
  const auto priority = [&](const std::shared_ptr<Work>& work) {
    return settings().seed == 0 ? work->serial : (work->lane * 0x9e3779b97f4a7c15 ^ draw) * draw;
  };
  while (!ready_.empty() && unfinished()) {
    std::swap(*std::ranges::max_element(ready_, {}, priority), ready_.back());
    const std::shared_ptr<Work> work = std::move(ready_.back());
    ready_.pop_back();
    const Action action = std::exchange(work->action, nullptr);
    if (action && !is_spoilt(work->device)) action();
    work->done = true;
    --pending_[work->device];
    for (const auto& waiter : std::exchange(work->waiters, {}))
      if (--waiter->awaited == 0) ready_.push_back(waiter);
  }
}

void Queue::finish(const std::shared_ptr<Work>& work) {
  run_while([&] { return work && !work->done; });
}

void Queue::finish_device(int device) {
  run_while([&] { return pending_[device] != 0; });
}

void Queue::finish_all() {
  run_while([] { return true; });
}

bool Queue::is_done(const std::shared_ptr<Work>& work) {
  if (!work || work->done) return true;
  run_while([steps = 16, &work]() mutable { return steps-- > 0 && !work->done; });
  return false;
}

Queue& queue() {
  static auto* const all = new Queue;  // outlives exit handlers
  return *all;
}

}  // namespace gpusim

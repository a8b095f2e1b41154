// The work of all streams. None of it runs until the host waits; then it runs in a legal order that
// is chosen to hurt. With seed 0 the newest goes first, and with any other, streams take priorities
// drawn anew for each wait.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <vector>

namespace gpusim {

using Action = std::function<void()>;

struct Work {
  Action action;
  int device;
  uint64_t serial, lane;  // work of one stream shares a lane
  int awaited = 0;
  bool done = false;
  std::vector<std::shared_ptr<Work>> waiters;
  std::function<bool()> advance;  // if it waits for another process: says whether it is done
};
using Works = std::vector<std::shared_ptr<Work>>;

class Queue {
 public:
  Queue();

  std::shared_ptr<Work> submit(int device, uint64_t lane, Action action, const Works& after);
  // Once started, the work stays on its device, beside other streams', until `advance` is true.
  void make_waiting(const std::shared_ptr<Work>& work, std::function<bool()> advance);

  // While they wait for another process, these let other threads into the runtime.
  void finish(std::shared_ptr<Work> work);
  void finish_device(int device);
  void finish_all();
  void finish_waiting(int device);

  // Runs all that needs no other process.
  void drain();
  // These run a little, so that a loop of queries ends.
  bool is_done(const std::shared_ptr<Work>& work);
  void nudge();

 private:
  void run_while(const std::function<bool()>& unfinished, bool may_wait = true);
  void complete(Work& work);

  Works ready_, running_, waiting_;  // the last holds all that have an `advance`
  std::vector<uint64_t> pending_;    // by device
  uint64_t submitted_ = 0;
  std::mt19937_64 random_;
};

Queue& queue();

}  // namespace gpusim

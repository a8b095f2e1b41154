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
};
using Works = std::vector<std::shared_ptr<Work>>;

class Queue {
 public:
  Queue();

  std::shared_ptr<Work> submit(int device, uint64_t lane, Action action, const Works& after);
  void finish(const std::shared_ptr<Work>& work);
  void finish_device(int device);
  void finish_all();
  // Runs a little, so that a loop of queries ends.
  bool is_done(const std::shared_ptr<Work>& work);

 private:
  void run_while(const std::function<bool()>& unfinished);

  Works ready_;
  std::vector<uint64_t> pending_;  // by device
  uint64_t submitted_ = 0;
  std::mt19937_64 random_;
};

Queue& queue();

}  // namespace gpusim

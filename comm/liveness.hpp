// Who is still there, and the one failure that all ranks report.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "comm/segment.hpp"

namespace ht {

class Liveness {
 public:
  // Claims the rank's slot, and starts a thread that beats its heart and watches the others.
  Liveness(Control& control, int rank, double heartbeat_seconds);
  ~Liveness();
  Liveness(const Liveness&) = delete;
  Liveness& operator=(const Liveness&) = delete;

  // The first report on any rank becomes the group's failure, and wakes everyone.
  void report(ht_status status, const std::string& message);
  // Reports, then throws whichever failure came first.
  [[noreturn]] void fail_group(ht_status status, const std::string& message);
  void throw_if_failed() const;

  bool is_gone(int peer) const;
  [[noreturn]] void blame_gone(int peer, const std::string& doing);

 private:
  void watch();
  void ring_everyone();

  Control& control_;
  const int rank_;
  const double heartbeat_seconds_;
  std::mutex mutex_;
  std::condition_variable leave_requested_;
  bool leaving_ = false;
  std::thread watchdog_;
};

}  // namespace ht

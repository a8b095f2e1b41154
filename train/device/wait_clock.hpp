// Adds up how long a stream stands still, by its own clock: the host runs ahead of it, so a host
// that waits need not mean lost time.
#pragma once

#include <memory>
#include <vector>

#include "train/device/check.hpp"

namespace train {

class WaitClock {
 public:
  explicit WaitClock(ht_stream* stream) : stream_(stream) {}

  // Counts the time from the work queued before `wait` to the work queued after it.
  template <class Wait>
  void time(const Wait& wait) {
    mark();
    wait();
    mark();
  }

  // Since the last call. Waits for the stream to get there.
  double take_seconds() {
    double total = 0;
    for (; used_ > 0; used_ -= 2) {
      double seconds = 0;
      check(ht_event_seconds(events_[used_ - 2].get(), events_[used_ - 1].get(), &seconds));
      total += seconds;
    }
    return total;
  }

 private:
  void mark() {
    if (used_ == events_.size()) {
      ht_event* event = nullptr;
      check(ht_event_create(&event));
      events_.emplace_back(event, ht_event_destroy);
    }
    check(ht_event_record_time(events_[used_++].get(), stream_));
  }

  ht_stream* stream_;
  std::vector<std::unique_ptr<ht_event, decltype(&ht_event_destroy)>> events_;
  size_t used_ = 0;
};

}  // namespace train

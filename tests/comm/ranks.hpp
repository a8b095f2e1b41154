// Runs the ranks of a group as threads, where ThreadSanitizer can watch them. If a launcher has
// started this process as one rank of a job, run_ranks takes that job's first ranks instead, which
// is how the same tests reach Gloo and NCCL.
#pragma once

#include <barrier>
#include <functional>
#include <string>

#include "tests/support/buffer.hpp"
#include "tests/support/stream.hpp"

namespace ht::test {

// For limits that a test waits out. A loaded machine must not starve a healthy rank for this long.
inline constexpr double kShortSeconds = 1;

// Used by no other group on this host.
std::string unique_name();

// Ends the process if it outlives any reasonable wait, so that a hang fails the suite.
class HangAlarm {
 public:
  HangAlarm();
  ~HangAlarm();
};

// Calls the body with the rank in the trace of any failure, and counts an exception as one.
void run_as_rank(int index, const std::function<void(int)>& body);

// Calls body(0) to body(count - 1), each on a thread of its own.
void run_threads(int count, const std::function<void(int)>& body);

// The status of joining, for descriptions that should fail. Leaves again if it got in.
ht_status try_to_join(ht_group_desc desc);

using GroupHandle = std::shared_ptr<ht_group>;
GroupHandle join(ht_group_desc desc);
GroupHandle subset(const ht_group* parent, const std::vector<int32_t>& ranks,
                   ht_group_subset_desc desc = {});

// Joins the launcher's job. With HALOTILE_TEST_DEVICE=cuda, its GPU becomes the test device, and
// with HALOTILE_TEST_GLOO set, it uses Gloo on one host too.
GroupHandle join_launched_job(ht_group_desc desc = {});

// A member of a group, with a stream. Converts to the group's handle.
class Rank {
 public:
  explicit Rank(ht_group_desc desc) : Rank(join(desc)) {}
  explicit Rank(GroupHandle group, uint64_t shuffle_seed = 0, std::barrier<>* hosts = nullptr);

  operator ht_group*() const { return group_.get(); }

  // With the settings of the first.
  Stream another_stream() const {
    return Stream({.device = test_device, .threads = 1, .shuffle_seed = shuffle_seed_});
  }

  // Waits for the other threads of run_ranks, without the group's help.
  void meet() const {
    if (hosts_ != nullptr) hosts_->arrive_and_wait();
  }

  // Syncs once all ranks have queued their work. One host's wait starts every shuffled stream in
  // the process, and work that is queued after that has little left to be reordered with.
  void finish() const {
    meet();
    stream.sync();
  }

  // A call finds a failure that is already known; otherwise its stream finds it.
  ht_status outcome(ht_status queued) const {
    return queued == HT_OK ? ht_stream_sync(stream) : queued;
  }

  void leave() { group_.reset(); }

  const int index, size;

 private:
  uint64_t shuffle_seed_;
  std::barrier<>* hosts_;
  GroupHandle group_;

 public:
  const Stream stream;
};

inline ht_status send(ht_group* group, const ht_tensor* tensor, int32_t to, ht_stream* stream) {
  const ht_message message{tensor, to, 0};
  return ht_send_receive(group, &message, 1, stream);
}
inline ht_status receive(ht_group* group, const ht_tensor* tensor, int32_t from,
                         ht_stream* stream) {
  const ht_message message{tensor, from, 1};
  return ht_send_receive(group, &message, 1, stream);
}

struct Job {
  int size;
  uint64_t shuffle_seed = 0;
  ht_group_desc group{};  // rank, size and a missing name are filled in
};

void run_ranks(const Job& job, const std::function<void(Rank&)>& body);

// Runs the job once for each of enough shuffle seeds to expose a missing wait.
void run_shuffled(int size, const std::function<void(Rank&)>& body);

}  // namespace ht::test

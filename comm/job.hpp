// One rank's membership of a job: its control channel, its transports, and the one order in which
// its calls run. All of the rank's groups share it.
#pragma once

#include <map>

#include "comm/channel.hpp"
#include "comm/control/member.hpp"
#include "comm/control/ticker.hpp"
#include "runtime/memory.hpp"
#include "runtime/stream.hpp"

namespace ht {

using Body = std::function<void(Channel&)>;

struct Order {
  std::shared_ptr<const Party> group;
  int rank;                       // in the group
  std::vector<Meeting> meetings;  // none if the rank is alone
  std::vector<Bytes> outputs;
  Body body;
};

class Job {
 public:
  explicit Job(const ht_group_desc& desc);
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  int rank() const { return terms_.rank; }
  int size() const { return terms_.size; }
  const char* transport_name(bool on_gpu) const;

  Journal& journal() { return journal_; }
  const Failure& failure() const { return *failure_; }
  void abort(const char* reason) noexcept;
  // With the error that all ranks are to get.
  void fail_with(const Error& error);

  // Waits for a ballot from each of the party. This is no call, so the host does not wait for
  // those.
  Ballots vote(const Party& party, std::vector<int64_t> ballot);

  // Refuses a stream that cannot reach other ranks.
  void require_lane(const Stream& stream) const;
  // Queues a call after the rank's previous one, on whichever stream that was.
  Marker enqueue(Stream& stream, Order order);

 private:
  void connect_cpus(const ht_group_desc& desc, Lifeline& lifeline);
  void connect_gpus(const ht_group_desc& desc, Lifeline& lifeline);
  Bytes make_inbox(const ht_group_desc& desc, ht_device device, int64_t usual_share);
  void tell(ht_group_listener listener, void* data);
  Turn take_turn(Order& order);
  void perform(const Order& order, const Turn& turn, Cpu cpu);

  const Terms terms_;
  const bool is_inexact_;
  const std::shared_ptr<Failure> failure_ = std::make_shared<Failure>();
  Journal journal_;
  std::unique_ptr<Member> member_;  // null for one rank

  ht_device device_;
  std::vector<Allocator::Buffer> inboxes_;
  std::shared_ptr<Board> board_;
  Lane on_cpu_, on_gpu_;
  std::string lack_of_cpu_lane_;

  std::mutex mutex_;
  std::map<uint64_t, uint64_t> meetings_by_party_;
  Marker last_;

  bool has_told_failure_ = false;
  std::optional<Ticker> herald_;
};

}  // namespace ht

// Some of a job's ranks, as one of them sees them. Copies are the same group.
#pragma once

#include "comm/channel.hpp"
#include "runtime/stream.hpp"

namespace ht {

class Job;

class Group {
 public:
  explicit Group(const ht_group_desc& desc);
  Group(const Group& parent, const ht_group_subset_desc& desc);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(party_->ranks.size()); }
  int64_t job_rank(int rank) const { return party_->ranks[rank]; }
  const Party& party() const { return *party_; }
  Job& job() const { return *job_; }

  // Throws what enqueue would, for callers that queue other work first.
  void check_usable(const Stream& stream) const;

  // Queues a collective. `outputs` is all that the body writes.
  Marker enqueue(Stream& stream, Signature signature, std::vector<Bytes> outputs,
                 std::function<void(Channel&)> body) const;
  // Queues a call that involves only the ranks of its meetings.
  Marker enqueue(Stream& stream, std::vector<Meeting> meetings, std::vector<Bytes> outputs,
                 std::function<void(Channel&)> body) const;

 private:
  std::shared_ptr<Job> job_;
  std::shared_ptr<const Party> party_;
  int rank_;
};

}  // namespace ht

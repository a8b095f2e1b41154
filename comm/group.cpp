#include "comm/group.hpp"

#include <numeric>

#include "comm/job.hpp"

namespace ht {

Group::Group(const ht_group_desc& desc) : job_(std::make_shared<Job>(desc)), rank_(job_->rank()) {
  std::vector<int64_t> everyone(job_->size());
  std::iota(everyone.begin(), everyone.end(), 0);
  party_ = std::make_shared<Party>(std::move(everyone));
}

Group::Group(const Group& parent, const ht_group_subset_desc& desc) : job_(parent.job_), rank_(-1) {
  require_range("count", desc.count, 1, parent.size());
  if (desc.ranks == nullptr) refuse("ranks is null, but it is required");
  const std::string own_name = desc.name != nullptr ? desc.name : parent.party().name;
  require_range("the length of name", std::ssize(own_name), 0, kMaxGroupName);
  if (!(desc.late_seconds >= 0))
    refuse("late_seconds is ", desc.late_seconds, ", but must be positive, or 0 for the default");
  std::vector<int64_t> members;
  for (const int32_t rank : std::span(desc.ranks, desc.count)) {
    const std::string name = concat("ranks[", members.size(), "]");
    require_range(name, rank, 0, parent.size() - 1);
    if (std::ranges::count(members, parent.job_rank(rank)) > 0)
      refuse(name, " is ", rank, " again; name each rank once");
    if (rank == parent.rank()) rank_ = static_cast<int>(members.size());
    members.push_back(parent.job_rank(rank));
  }
  if (rank_ < 0)
    refuse("ranks leaves out the caller, rank ", parent.rank(),
           "; only its own ranks make a group");
  party_ = std::make_shared<Party>(
      std::move(members), own_name,
      desc.late_seconds > 0 ? desc.late_seconds : parent.party().late_seconds);
}

void Group::check_usable(const Stream& stream) const {
  job_->failure().throw_if_set();
  if (size() > 1) job_->require_lane(stream);
}

Marker Group::enqueue(Stream& stream, Signature signature, std::vector<Bytes> outputs,
                      std::function<void(Channel&)> body) const {
  std::vector<Meeting> meetings;
  if (size() > 1) meetings.push_back({party_, std::move(signature)});
  return enqueue(stream, std::move(meetings), std::move(outputs), std::move(body));
}

Marker Group::enqueue(Stream& stream, std::vector<Meeting> meetings, std::vector<Bytes> outputs,
                      std::function<void(Channel&)> body) const {
  for (Meeting& meeting : meetings) {
    std::string& label = meeting.signature.label;
    if (label.size() > kMaxPhrase) {
      meeting.signature.digest = add_to_digest(meeting.signature.digest, digest_of(label));
      label.replace(kMaxPhrase, std::string::npos, "...");
    }
    if (stream.is_gpu()) label += kOnGpu;
  }
  return job_->enqueue(stream,
                       {party_, rank_, std::move(meetings), std::move(outputs), std::move(body)});
}

}  // namespace ht

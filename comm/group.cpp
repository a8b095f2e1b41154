#include "comm/group.hpp"

#include <cstring>
#include <optional>

#include "comm/patience.hpp"
#include "comm/rendezvous.hpp"
#include "comm/shm_transport.hpp"
#include "runtime/error.hpp"

namespace ht {
namespace {

void default_seconds(const char* name, double& seconds, double otherwise) {
  if (seconds == 0) seconds = otherwise;
  if (!(seconds > 0)) refuse(name, " is ", seconds, ", but must be positive, or 0 for the default");
}

ht_group_desc with_defaults(ht_group_desc desc) {
  if (desc.size == 0) desc.size = 1;
  require_range("size", desc.size, 1, HT_MAX_RANKS);
  require_range("rank", desc.rank, 0, desc.size - 1);
  if (desc.name == nullptr) desc.name = "";
  if (desc.size > 1)
    require_range("the length of name", static_cast<int64_t>(std::strlen(desc.name)), 1,
                  kMaxGroupName);
  default_seconds("join_seconds", desc.join_seconds, 60);
  default_seconds("heartbeat_seconds", desc.heartbeat_seconds, 60);
  default_seconds("late_seconds", desc.late_seconds, 1800);
  return desc;
}

Segment find_segment(const ht_group_desc& desc) {
  if (desc.rank == 0) return Segment::create(desc.size);
  Segment segment = Segment::attach(fetch_shared_memory(desc.name, desc.rank, desc.join_seconds));
  if (segment.control().size != desc.size)
    fail(HT_RANK_MISMATCH, "rank ", desc.rank, " has size = ", desc.size, ", but rank 0 has ",
         segment.control().size, "; give all ranks the same size");
  return segment;
}

// A stream that has failed drops its work unrun. The other ranks must hear of that, or they would
// wait for this one until their limit.
class Obligation {
 public:
  explicit Obligation(Group& group) : group_(group) {}
  Obligation(const Obligation&) = delete;
  Obligation& operator=(const Obligation&) = delete;
  ~Obligation() {
    if (!met_) group_.abort("its stream failed before it could finish a collective");
  }
  void mark_met() { met_ = true; }

 private:
  Group& group_;
  bool met_ = false;
};

}  // namespace

Group::Group(const ht_group_desc& desc)
    : desc_(with_defaults(desc)),
      name_(desc_.name),
      inboxes_(
          Allocator({HT_DEVICE_CPU, 0}, desc.allocator).allocate(size() * Channel::kInboxBytes)),
      segment_(find_segment(desc_)),
      liveness_(segment_.control(), rank(), desc_.heartbeat_seconds),
      transport_(make_shm_transport(segment_, liveness_, rank(), desc_.late_seconds)) {
  if (size() > 1) wait_for_everyone();
}

Group::~Group() { last_.sync_quietly(); }

void Group::wait_for_everyone() {
  Control& control = segment_.control();
  std::optional<Doorman> doorman;
  if (rank() == 0) doorman.emplace(name_);
  for (Patience patience(desc_.join_seconds); !control.open;) {
    std::string missing;
    for (int peer = 0; peer < size(); ++peer) {
      if (liveness_.is_gone(peer) && !control.open) liveness_.blame_gone(peer, "the group to form");
      if (control.ranks[peer].presence < Presence::present)
        missing += concat(missing.empty() ? "rank " : " and rank ", peer);
    }
    if (!control.open) liveness_.throw_if_failed();
    if (doorman && missing.empty()) {
      // Frees the name first, so that the ranks can use it again as soon as they are released.
      doorman.reset();
      control.open = true;
    } else if (!missing.empty() && patience.exhausted()) {
      liveness_.fail_group(HT_TIMEOUT, concat(missing, " of ", size(), " did not join the group '",
                                              name_, "' within ", desc_.join_seconds, " s"));
    } else if (doorman) {
      doorman->hand_out(segment_.file());
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

void Group::abort(const std::string& reason) {
  liveness_.report(HT_RANK_FAILED, concat("rank ", rank(), " of ", size(), " gave up: ", reason));
}

void Group::check_usable(const Call& call) {
  liveness_.throw_if_failed();
  for (int peer = 0; peer < size(); ++peer)
    if (liveness_.is_gone(peer)) liveness_.blame_gone(peer, call.label);
}

bool Group::is_alone_on_gpu(const Stream& stream) const {
  if (stream.is_gpu() && size() > 1)
    fail(HT_UNSUPPORTED, "the stream is on a GPU and the group has ", size(),
         " ranks, but this version communicates only between CPUs; use a group of one");
  return stream.is_gpu();
}

Marker Group::enqueue(Stream& stream, Call call, std::function<void(const Channel&)> collective) {
  check_usable(call);
  call.number = ++calls_;
  stream.wait(last_);
  stream.launch_blocking([this, call = std::move(call), collective = std::move(collective),
                          cpu = stream.cpu(), obligation = std::make_shared<Obligation>(*this)] {
    collective({rank(), size(), call, *transport_, inboxes_.get(), cpu});
    obligation->mark_met();
  });
  last_ = stream.record();
  return last_;
}

}  // namespace ht

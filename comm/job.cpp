#include "comm/job.hpp"

#include <dlfcn.h>
#include <sys/resource.h>
#include <unistd.h>

#include "comm/transport/shm_transport.hpp"
#include "kernels/dispatch.hpp"

namespace ht {
namespace {

// Null if it cannot be had, and `problem` then says why.
MakeGloo* load_gloo(std::string& problem) {
  const std::string path = path_beside_library("libhalotile_gloo.so");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    problem = concat(dlerror(), "; install libgloo-dev, and build halotile again");
    return nullptr;
  }
  const auto entry =
      reinterpret_cast<decltype(&ht_gloo_transport)>(dlsym(library, "ht_gloo_transport"));
  MakeGloo* make = entry != nullptr ? entry(HT_VERSION) : nullptr;
  if (make == nullptr) problem = path + " is not from halotile " HT_VERSION "; install it again";
  return make;
}

// The hub, Gloo and NCCL each have a connection or two for every rank.
void allow_open_files(int ranks) {
  constexpr rlim_t kUsual = 1024, kEach = 4;
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = std::clamp(kUsual + kEach * ranks, files.rlim_cur, files.rlim_max);
  setrlimit(RLIMIT_NOFILE, &files);
}

// Streams may hold it, and ask it for the failure, after the job has gone.
std::shared_ptr<Board> make_board(int gpu, const std::shared_ptr<Failure>& failure) {
  const auto throw_cause = std::make_shared<std::function<void()>>([failure] {
    failure->wait_for(2 * kVerdictWait);
    failure->throw_if_set();
    fail(HT_RANK_FAILED, "a collective failed");
  });
  const ht_device pinned{HT_DEVICE_CUDA_HOST, gpu};
  return {new (allocate(pinned, sizeof(Board))) Board{{.throw_cause = throw_cause.get()}},
          [pinned, throw_cause](Board* board) { release_quietly(pinned, board); }};
}

// A stream that has failed drops its work unrun. The other ranks must hear of that, or they would
// wait for this one until their limit.
class Obligation {
 public:
  explicit Obligation(Job& job) : job_(job) {}
  Obligation(const Obligation&) = delete;
  Obligation& operator=(const Obligation&) = delete;
  ~Obligation() {
    if (!is_met_) job_.abort("its stream failed before it could finish a collective");
  }
  void mark_met() { is_met_ = true; }

 private:
  Job& job_;
  bool is_met_ = false;
};

}  // namespace

Job::Job(const ht_group_desc& desc)
    : terms_(desc), is_inexact_(desc.inexact != 0), device_(resolve_device(desc.device)) {
  Allocator({HT_DEVICE_CPU, 0}, desc.allocator);  // refuses a bad one before others count on us
  if (size() == 1) return;
  allow_open_files(size());
  member_ = std::make_unique<Member>(terms_, journal_, *failure_);
  try {
    member_->wait_for_everyone();
    connect_cpus(desc, *member_);
    if (device_.type == HT_DEVICE_CUDA) connect_gpus(desc, *member_);
    // So that a rank returns only once all have come through.
    member_->trade({""});
    if (desc.listener != nullptr)
      herald_.emplace("ht-herald", [this, listener = desc.listener, data = desc.listener_data] {
        tell(listener, data);
      });
  } catch (const std::exception& error) {
    abort(error.what());
    throw;
  }
}

Job::~Job() {
  try {
    last_.sync();
  } catch (const std::exception& error) {
    // Only if others may be waiting for that call.
    if (member_ && journal_.has_unfinished_call()) abort(error.what());
  }
  if (member_) member_->leave();
}

void Job::connect_cpus(const ht_group_desc& desc, Lifeline& lifeline) {
  if (lifeline.is_one_host && desc.use_gloo == 0) {
    on_cpu_ = {make_shm_transport(lifeline), make_inbox(desc, {HT_DEVICE_CPU, 0}, 256 << 10)};
    return;
  }
  std::string problem;
  MakeGloo* make_gloo = load_gloo(problem);
  const std::vector<std::string> problems = lifeline.trade({problem.substr(0, 400)});
  for (int peer = size() - 1; peer >= 0; --peer)
    if (!problems[peer].empty())
      lack_of_cpu_lane_ = concat("CPUs on several hosts need Gloo, which rank ", peer,
                                 " cannot load: ", problems[peer]);
  if (lack_of_cpu_lane_.empty())
    on_cpu_ = {std::unique_ptr<Transport>(make_gloo(lifeline)),
               make_inbox(desc, {HT_DEVICE_CPU, 0}, 2 << 20)};
  else if (device_.type != HT_DEVICE_CUDA)
    fail(HT_UNSUPPORTED, lack_of_cpu_lane_);
}

void Job::connect_gpus(const ht_group_desc& desc, Lifeline& lifeline) {
  const Stream stream({.device = device_});
  board_ = make_board(device_.index, failure_);
  journal_.follow_gpu({board_, &board_->progress});
  on_gpu_.inbox = make_inbox(desc, device_, 32 << 20);
  // Loading a kernel later would hold the host until the collectives before it were done.
  plan_on_gpu(Fold{.dtype = DType::f32}, stream.gpu()).run(nullptr);
  const auto make_nccl = reinterpret_cast<MakeNccl*>(gpu_backend().planner(kMakeNccl));
  on_gpu_.transport.reset(make_nccl(lifeline, stream.gpu(), *board_));
}

Bytes Job::make_inbox(const ht_group_desc& desc, ht_device device, int64_t usual_share) {
  constexpr int64_t kUsualMost = 64 << 20;
  const auto bytes = static_cast<size_t>(
      desc.buffer_bytes != 0 ? desc.buffer_bytes : std::min(usual_share * size(), kUsualMost));
  return {inboxes_.emplace_back(Allocator(device, desc.allocator).allocate(bytes)).get(), bytes};
}

const char* Job::transport_name(bool on_gpu) const {
  const auto& transport = (on_gpu ? on_gpu_ : on_cpu_).transport;
  return transport ? transport->name() : "";
}

void Job::tell(ht_group_listener listener, void* data) {
  for (const std::string& warning : member_->take_warnings())
    listener(HT_OK, warning.c_str(), data);
  try {
    if (!has_told_failure_) failure_->throw_if_set();
  } catch (const Error& error) {
    has_told_failure_ = true;
    listener(error.status(), error.what(), data);
  }
}

void Job::abort(const char* reason) noexcept {
  try {
    fail_with({HT_RANK_FAILED, concat("rank ", rank(), " of ", size(), " gave up: ", reason)});
  } catch (const std::exception&) {
    failure_->set(kOutOfMemory);  // the control thread then hangs up, which tells the others
  }
}

void Job::fail_with(const Error& error) {
  if (member_)
    member_->fail_job(error);
  else
    failure_->set(error);
}

Ballots Job::vote(const Party& party, std::vector<int64_t> ballot) {
  failure_->throw_if_set();
  if (party.ranks.size() == 1) return {std::move(ballot)};
  return member_->vote(Party(party.ranks, concat(party.name, kVotes), party.late_seconds), ballot);
}

void Job::require_lane(const Stream& stream) const {
  if (!stream.is_gpu()) {
    if (!on_cpu_.transport) fail(HT_UNSUPPORTED, lack_of_cpu_lane_);
    return;
  }
  if (device_.type != HT_DEVICE_CUDA || device_.index != stream.device().index)
    refuse("the stream is on cuda:", stream.device().index, ", but the group was made for ",
           device_.type == HT_DEVICE_CUDA ? concat("cuda:", device_.index) : "the CPU alone",
           "; give the group this device");
  if (gpu_backend().is_capturing(stream.gpu()))
    refuse("the stream is recording a graph, which cannot hold a collective; end the graph first");
}

Turn Job::take_turn(Order& order) {
  Turn turn{.outputs = std::move(order.outputs)};
  if (order.meetings.empty()) return turn;
  for (auto& [party, signature, number] : order.meetings) {
    number = ++meetings_by_party_[party->id];
    uint64_t shared = digest_of(signature.label);
    for (const uint64_t field : {party->id, number, signature.digest})
      shared = add_to_digest(shared, field);
    const auto with = [shared](const std::vector<int64_t>& bytes, size_t place) {
      return add_to_digest(shared, bytes.empty() ? 0 : bytes[place]);
    };
    for (size_t place = 0; place < party->ranks.size(); ++place)
      if (const auto peer = static_cast<int>(party->ranks[place]); peer != rank())
        turn.stamps.push_back({peer, with(signature.sent, place), with(signature.expected, place)});
  }
  turn.serial = journal_.add(std::move(order.meetings));
  return turn;
}

void Job::perform(const Order& order, const Turn& turn, Cpu cpu) {
  const Lane& lane = turn.gpu != nullptr ? on_gpu_ : on_cpu_;
  const bool is_whole_job =
      std::ssize(order.group->ranks) == size() && std::ranges::is_sorted(order.group->ranks);
  Channel channel({*order.group, order.rank, lane, turn, cpu, is_whole_job, is_inexact_});
  if (turn.stamps.empty()) return order.body(channel);
  try {
    if (turn.gpu == nullptr) write_shared(journal_.on_cpu().started, turn.serial);
    lane.transport->begin(turn);
    order.body(channel);
    channel.finish();
    lane.transport->end(turn);
    if (turn.gpu == nullptr) write_shared(journal_.on_cpu().finished, turn.serial);
  } catch (const std::exception& error) {
    abort(error.what());
    throw;
  }
}

Marker Job::enqueue(Stream& stream, Order order) {
  failure_->throw_if_set();
  const bool is_alone = order.meetings.empty();
  if (is_alone && stream.is_gpu()) {  // which may be recording a graph
    perform(order, {.gpu = &stream.gpu()}, {});
    return stream.record();
  }
  if (!is_alone) require_lane(stream);

  const std::lock_guard lock(mutex_);
  stream.is_gpu() && !last_.is_on_gpu() ? last_.sync() : stream.wait(last_);
  try {
    Turn turn = take_turn(order);
    if (stream.is_gpu()) {
      turn.gpu = &stream.gpu();
      stream.depend_on({board_, &board_->fault});
    }
    stream.launch_blocking([this, order = std::move(order), turn = std::move(turn),
                            cpu = stream.cpu(), obligation = std::make_shared<Obligation>(*this)] {
      perform(order, turn, cpu);
      obligation->mark_met();
    });
    return last_ = stream.record();
  } catch (const std::bad_alloc&) {
    // The call is half made: this rank is out of step, and last_ may not cover its work.
    if (!is_alone) abort("host memory is exhausted");
    stream.sync_quietly();
    throw;
  }
}

}  // namespace ht

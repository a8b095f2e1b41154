// NCCL, for GPUs: one non-blocking communicator for the whole job, which a watchdog aborts once the
// job has failed.
//
// Issuing, polling and aborting share a lock, since polling writes to the communicator and an abort
// frees it. Nothing that can block is done under that lock. A kernel's first launch can.
#include "comm/control/patience.hpp"
#include "comm/control/ticker.hpp"
#include "comm/transport/seal_cuda.hpp"
#include "runtime/calls_cuda.hpp"

#if HT_HAS_NCCL
#include <nccl.h>

#include <cstring>
#include <set>

#define HT_NCCL(name) HT_LIBRARY_FUNCTION(nccl_library, name)

namespace ht::cuda {
namespace {

void require_nccl() {
  constexpr int kOldest = 21400;  // the first with non-blocking communicators
  if (nccl_library() == nullptr)
    fail(HT_UNSUPPORTED, "libnccl.so.2 does not load, and ranks on GPUs need it; install NCCL, or ",
         "put its folder in LD_LIBRARY_PATH");
  int version = 0;
  HT_NCCL(ncclGetVersion)(&version);
  if (version < kOldest)
    fail(HT_UNSUPPORTED, "NCCL's version is ", version, ", but must be ", kOldest, " or later");
  if (const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
      blocking != nullptr && std::strtol(blocking, nullptr, 0) != 0)
    refuse("NCCL_COMM_BLOCKING is ", blocking, ", and a blocking NCCL can hang; unset it");
}

// NCCL refuses two ranks on one GPU, unless it believes that they are on different hosts.
void allow_shared_gpus(Lifeline& lifeline, int index) {
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, index), "describe the GPU");
  const std::vector<std::string> cards = lifeline.trade({{card.uuid.bytes, sizeof card.uuid}});
  if (std::set(cards.begin(), cards.end()).size() == cards.size()) return;
  if (lifeline.rank == 0)
    lifeline.warn(
        concat(cards.size(), " ranks share fewer GPUs, so all go through sockets, which is slow"));
  setenv("NCCL_HOSTID", concat("halotile-rank-", lifeline.rank).c_str(), 1);
  for (const auto& [name, value] :
       {std::pair{"NCCL_IB_DISABLE", "1"}, {"NCCL_RAS_ENABLE", "0"}, {"NCCL_NET_PLUGIN", "none"}})
    setenv(name, value, 0);
  if (lifeline.is_one_host) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}

std::shared_ptr<uint64_t> cleared_words(const Gpu& gpu, size_t count) {
  void* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(uint64_t)), "allocate memory for stamps");
  std::shared_ptr<uint64_t> words(static_cast<uint64_t*>(data), cudaFree);
  check(cudaMemsetAsync(data, 0, count * sizeof(uint64_t), stream_of(gpu)), "clear memory");
  return words;
}

class NcclTransport final : public Transport {
 public:
  // The GPU must be current.
  NcclTransport(Lifeline& lifeline, const Gpu& gpu, Board& board)
      : lifeline_(lifeline),
        gpu_index_(gpu.index),
        words_(cleared_words(gpu, 2 * static_cast<size_t>(lifeline.size) + 1)),
        seal_{&board, words_.get() + 1, words_.get() + 1 + lifeline.size, words_.get()},
        connecting_(lifeline.join_seconds),
        watchdog_("ht-watchdog", [this] { watch(); }) {}

  ~NcclTransport() override {
    // Some versions finish only along with the other ranks, which may have work left.
    constexpr double kSeconds = 10;
    const std::lock_guard lock(mutex_);
    if (comm_ == nullptr) return;
    const auto is_calm = [this] { return is_connected_ && !lifeline_.failure().is_set(); };
    ncclResult_t state = is_calm() ? HT_NCCL(ncclCommFinalize)(comm_) : ncclInvalidUsage;
    for (Patience patience(kSeconds); state == ncclInProgress && !patience.exhausted();
         std::this_thread::sleep_for(std::chrono::milliseconds(1)))
      state = poll();
    // Nothing is in flight any more, and ncclCommDestroy could wait for a neighbour.
    HT_NCCL(ncclCommAbort)(comm_);
    comm_ = nullptr;
  }

  // Apart from the constructor, so that the destructor runs if it fails.
  void connect(const Gpu& gpu) {
    ncclUniqueId id{};
    if (lifeline_.rank == 0) require(HT_NCCL(ncclGetUniqueId)(&id));
    lifeline_.trade({{id.internal, sizeof id}})[0].copy(id.internal, sizeof id);
    {
      const std::lock_guard lock(mutex_);
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      result_ =
          HT_NCCL(ncclCommInitRankConfig)(&comm_, lifeline_.size, id, lifeline_.rank, &config);
    }
    settle();

    // A pair's first message waits on the host for both, as does a kernel's first launch.
    Turn greeting{.outputs = {{}}, .gpu = &gpu};
    for (int peer = 0; peer < lifeline_.size; ++peer)
      if (peer != lifeline_.rank) greeting.stamps.push_back({peer, 2, 2});
    begin(greeting);
    end(greeting);
    check(cudaStreamSynchronize(stream_of(gpu)), "connect the GPUs");
    if (has_fault()) lifeline_.throw_cause_of(fault());
    is_connected_ = true;
  }

  const char* name() const override { return "nccl"; }

  void begin(const Turn& turn) override {
    latest_ = turn.serial;
    seal_.mark_started(turn);
  }

  void end(const Turn& turn) override {
    seal_.write_stamps(turn);
    const auto word = [](uint64_t* at) { return std::as_writable_bytes(std::span(at, 1)); };
    Traffic stamps;
    for (const Stamp& stamp : turn.stamps) {
      stamps.sends.push_back({stamp.peer, word(seal_.outgoing + stamp.peer)});
      stamps.receives.push_back({stamp.peer, word(seal_.incoming + stamp.peer)});
    }
    exchange(turn, stamps, false);
    seal_.check_stamps(turn);
    seal_.poison_if_failed(turn);
  }

  void exchange(const Turn& turn, const Traffic& traffic, bool) override {
    if (traffic.sends.empty() && traffic.receives.empty()) return;
    issue(turn, [&](cudaStream_t stream) {
      for (const auto& [peer, bytes] : traffic.sends)
        note(HT_NCCL(ncclSend)(bytes.data(), bytes.size(), ncclUint8, peer, comm_, stream));
      for (const auto& [peer, bytes] : traffic.receives)
        note(HT_NCCL(ncclRecv)(bytes.data(), bytes.size(), ncclUint8, peer, comm_, stream));
    });
  }

  // Its rings send each byte between two hosts once, where exchanges would send it to every rank.
  bool try_gather(const Turn& turn, std::span<const Split> splits) override {
    issue(turn, [&](cudaStream_t stream) {
      for (const Split& split : splits) {
        if (split.all().empty()) continue;
        if (split.partition.is_equal()) {
          note(HT_NCCL(ncclAllGather)(split.part, split.whole, split.place_of(0).size(), ncclUint8,
                                      comm_, stream));
          continue;
        }
        for (int root = 0; root < lifeline_.size; ++root)
          if (const Bytes place = split.place_of(root); !place.empty())
            note(HT_NCCL(ncclBroadcast)(root == lifeline_.rank ? split.part : place.data(),
                                        place.data(), place.size(), ncclUint8, root, comm_,
                                        stream));
      }
    });
    return true;
  }

  bool try_inexact_reduce(const Turn& turn, std::span<const Split> splits, ht_reduction reduction,
                          bool to_all) override {
    const auto fits = [&](const Split& split) {
      return is_float(split.dtype) && (to_all || split.partition.is_equal());
    };
    if ((reduction != HT_REDUCE_SUM && reduction != HT_REDUCE_MEAN) ||
        !std::ranges::all_of(splits, fits))
      return false;
    issue(turn, [&](cudaStream_t stream) {
      const ncclRedOp_t op = reduction == HT_REDUCE_SUM ? ncclSum : ncclAvg;
      for (const Split& split : splits) {
        if (split.all().empty()) continue;
        const ncclDataType_t type = split.dtype == DType::f32   ? ncclFloat32
                                    : split.dtype == DType::f16 ? ncclFloat16
                                                                : ncclBfloat16;
        note(to_all ? HT_NCCL(ncclAllReduce)(split.whole, split.whole, split.partition.total(),
                                             type, op, comm_, stream)
                    : HT_NCCL(ncclReduceScatter)(split.whole, split.part, split.partition[0].count,
                                                 type, op, comm_, stream));
      }
    });
    return true;
  }

 private:
  static bool is_error(ncclResult_t result) {
    return result != ncclSuccess && result != ncclInProgress;
  }

  void note(ncclResult_t result) {
    if (!is_error(result_)) result_ = result;
  }

  Error complaint(ncclResult_t result) const {
    return {HT_SYSTEM, concat("NCCL failed on rank ", lifeline_.rank, ": ",
                              HT_NCCL(ncclGetErrorString)(result), " (",
                              HT_NCCL(ncclGetLastError)(nullptr), "); NCCL_DEBUG=WARN says more")};
  }

  void require(ncclResult_t result) {
    if (is_error(result)) lifeline_.throw_cause_of(complaint(result));
  }

  ncclResult_t poll() {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = HT_NCCL(ncclCommGetAsyncError)(comm_, &state);
    return is_error(asked) ? asked : state;
  }

  template <class Calls>
  void issue(const Turn& turn, const Calls& calls) {
    const OnGpu current(gpu_index_);
    {
      const std::lock_guard lock(mutex_);
      lifeline_.failure().throw_if_set();
      result_ = HT_NCCL(ncclGroupStart)();
      calls(stream_of(*turn.gpu));
      note(HT_NCCL(ncclGroupEnd)());
    }
    settle();
  }

  // Only after this is the work on its stream, and the communicator free for more.
  void settle() {
    constexpr int kEagerPolls = 2000;
    for (int polls = 0; result_ == ncclInProgress; polls += polls < kEagerPolls ? 1 : 0) {
      polls < kEagerPolls ? std::this_thread::yield()
                          : std::this_thread::sleep_for(std::chrono::microseconds(100));
      const std::lock_guard lock(mutex_);
      lifeline_.failure().throw_if_set();
      result_ = poll();
    }
    require(result_);
  }

  bool has_fault() const {
    return __atomic_load_n(&seal_.board->fault.kind, __ATOMIC_ACQUIRE) != Fault::kNone;
  }
  Error fault() const {
    return wrong_stamp(lifeline_.rank, static_cast<int>(seal_.board->fault.position));
  }

  // A peer that has left in peace may show as an error, which matters only during a call.
  ncclResult_t state_of_running_call() {
    const std::lock_guard lock(mutex_);
    return comm_ != nullptr && read_shared(seal_.board->progress.finished) < latest_ ? poll()
                                                                                     : ncclSuccess;
  }

  void watch() {
    if (!lifeline_.failure().is_set()) {
      if (has_fault())
        lifeline_.suspect(fault());
      else if (const ncclResult_t state = state_of_running_call(); is_error(state))
        lifeline_.suspect(complaint(state));
      else if (!is_connected_ && connecting_.exhausted())
        lifeline_.fail_job({HT_TIMEOUT, concat("NCCL did not connect rank ", lifeline_.rank,
                                               " within ", lifeline_.join_seconds,
                                               " s; check NCCL_SOCKET_IFNAME and the firewall")});
    }
    if (!lifeline_.failure().is_set()) return;
    write_shared(seal_.board->has_failed, 1);
    const std::lock_guard lock(mutex_);
    if (comm_ == nullptr) return;
    cudaSetDevice(gpu_index_);
    HT_NCCL(ncclCommAbort)(std::exchange(comm_, nullptr));
  }

  Lifeline& lifeline_;
  const int gpu_index_;
  std::shared_ptr<uint64_t> words_;
  const Seal seal_;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  ncclResult_t result_ = ncclSuccess;  // of the calling thread's latest step
  std::atomic<uint64_t> latest_ = 0;
  std::atomic<bool> is_connected_ = false;
  Patience connecting_;
  Ticker watchdog_;
};

Transport* make_nccl(Lifeline& lifeline, const Gpu& gpu, Board& board) {
  const OnGpu current(gpu.index);
  allow_shared_gpus(lifeline, gpu.index);
  require_nccl();
  auto transport = std::make_unique<NcclTransport>(lifeline, gpu, board);
  transport->connect(gpu);
  return transport.release();
}

}  // namespace
}  // namespace ht::cuda
#else
namespace ht::cuda {
namespace {

Transport* make_nccl(Lifeline&, const Gpu&, Board&) {
  fail(HT_UNSUPPORTED, "halotile was built without nccl.h, and ranks on GPUs need it; install ",
       "NCCL, and build again");
}

}  // namespace
}  // namespace ht::cuda
#endif

static const bool kOffersNccl = ht::offer_planner(
    ht::kMakeNccl, reinterpret_cast<ht::GpuBackend::AnyFunction>(&ht::cuda::make_nccl));

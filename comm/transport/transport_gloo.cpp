// Gloo's TCP pairs, for CPUs on several hosts. This is libhalotile_gloo.so.
//
// Gloo ends the process if a message is longer than its buffer. So a call's parcels go in a slot
// that is named by its stamp, and those of different calls never meet.
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <csignal>

#include "comm/control/ticker.hpp"
#include "comm/transport/transport.hpp"

namespace ht {
namespace {

using Buffer = std::unique_ptr<gloo::transport::UnboundBuffer>;

constexpr uint64_t kStampSlot = 0;
constexpr uint64_t slot_for(uint64_t stamp) { return stamp | 1; }
// Limits are the hub's to keep.
constexpr auto kForever = std::chrono::hours(24 * 365);

// Gloo writes to sockets from the calling thread, and a closed one would raise SIGPIPE.
class NoBrokenPipes {
 public:
  NoBrokenPipes() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &before_);
  }
  ~NoBrokenPipes() {
    const timespec at_once{};
    sigtimedwait(&pipe_, nullptr, &at_once);
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }
  NoBrokenPipes(const NoBrokenPipes&) = delete;
  NoBrokenPipes& operator=(const NoBrokenPipes&) = delete;

 private:
  sigset_t pipe_{}, before_{};
};

// On a thread of ours, since Gloo's own inherits its mask of signals.
std::shared_ptr<gloo::transport::Device> open_device(const std::string& address) {
  std::shared_ptr<gloo::transport::Device> device;
  std::string problem;
  start_thread("ht-gloo", [&] {
    try {
      device = gloo::transport::tcp::CreateDevice(address.c_str());
    } catch (const std::exception& error) {
      problem = error.what();
    }
  }).join();
  if (!device) fail(HT_SYSTEM, "Gloo cannot use the address ", address, ": ", problem);
  return device;
}

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(Lifeline& lifeline)
      : lifeline_(lifeline),
        device_(open_device(lifeline.own_address)),
        context_(device_->createContext(lifeline.rank, lifeline.size)),
        stamps_(lifeline.size),
        arrived_(lifeline.size) {
    // It waits five times this for a connection.
    context_->setTimeout(std::chrono::milliseconds(
        static_cast<int64_t>(std::clamp(lifeline.join_seconds * 200, 100.0, 1e8))));
    std::vector<std::string> addresses(lifeline.size);
    for (int peer = 0; peer < lifeline.size; ++peer) {
      if (peer == lifeline.rank) continue;
      const std::vector<char> bytes = context_->createPair(peer)->address().bytes();
      addresses[peer].assign(bytes.begin(), bytes.end());
    }
    connect(lifeline.trade(addresses));
    watchdog_.emplace("ht-watchdog", [this] { wake_if_failed(); });
  }

  const char* name() const override { return "gloo"; }

  void exchange(const Turn& turn, const Traffic& traffic, bool is_first) override {
    lifeline_.failure().throw_if_set();
    const NoBrokenPipes quiet;
    int peer = 0;  // the one in hand
    try {
      post(turn, traffic, is_first, peer);
      // Stamps come first, since the parcels of a different call would never arrive.
      for (const Pending& each : pending_) {
        peer = each.peer;
        if (!(each.receives ? each.buffer->waitRecv(kForever) : each.buffer->waitSend(kForever)))
          lifeline_.failure().throw_if_set();
        if (each.receives && each.slot == kStampSlot && arrived_[peer] != stamps_[peer].in)
          throw wrong_stamp(lifeline_.rank, peer);
      }
    } catch (const Error& error) {
      give_up(error);
    } catch (const std::exception& error) {
      give_up(lost(peer, error));
    }
    forget_buffers();
  }

 private:
  struct Pending {
    Buffer buffer;
    int peer;
    bool receives;
    uint64_t slot;
  };

  void connect(const std::vector<std::string>& addresses) {
    const Ticker watchdog("ht-watchdog", [this] {
      if (lifeline_.failure().is_set()) close_pairs();
    });
    for (int peer = 0; peer < lifeline_.size; ++peer) {
      try {
        if (peer != lifeline_.rank)
          context_->getPair(peer)->connect({addresses[peer].begin(), addresses[peer].end()});
      } catch (const std::exception& error) {
        lifeline_.throw_cause_of(lost(peer, error));
      }
      lifeline_.failure().throw_if_set();
    }
  }

  void post(const Turn& turn, const Traffic& traffic, bool is_first, int& peer) {
    const auto add = [&](int to, Bytes bytes, bool receives, uint64_t slot) {
      Buffer buffer = context_->createUnboundBuffer(bytes.data(), bytes.size());
      auto& posted = *buffer;
      {
        const std::lock_guard lock(mutex_);
        pending_.push_back({std::move(buffer), peer = to, receives, slot});
      }
      receives ? posted.recv(to, slot) : posted.send(to, slot);
    };
    const auto word = [](uint64_t& value) { return std::as_writable_bytes(std::span(&value, 1)); };
    if (is_first) {
      for (const Stamp& stamp : turn.stamps) stamps_[stamp.peer] = stamp;
      for (const Stamp& each : turn.stamps)
        add(each.peer, word(arrived_[each.peer]), true, kStampSlot);
      for (const Stamp& each : turn.stamps)
        add(each.peer, word(stamps_[each.peer].out), false, kStampSlot);
    }
    for (const auto& [from, bytes] : traffic.receives)
      add(from, bytes, true, slot_for(stamps_[from].in));
    for (const auto& [to, bytes] : traffic.sends) add(to, bytes, false, slot_for(stamps_[to].out));
  }

  Error lost(int peer, const std::exception& error) const {
    return {HT_RANK_FAILED, concat("rank ", lifeline_.rank, " cannot reach rank ", peer,
                                   " through Gloo: ", error.what())};
  }

  // Gloo must let go of the caller's memory before this returns.
  [[noreturn]] void give_up(const Error& symptom) {
    lifeline_.suspect(symptom);
    close_pairs();
    forget_buffers();
    lifeline_.throw_cause_of(symptom);
  }

  void close_pairs() {
    for (int peer = 0; peer < lifeline_.size; ++peer)
      if (peer != lifeline_.rank) context_->getPair(peer)->close();
  }

  void forget_buffers() {
    const std::lock_guard lock(mutex_);
    pending_.clear();
  }

  void wake_if_failed() {
    if (!lifeline_.failure().is_set()) return;
    const std::lock_guard lock(mutex_);
    for (const Pending& each : pending_)
      each.receives ? each.buffer->abortWaitRecv() : each.buffer->abortWaitSend();
  }

  Lifeline& lifeline_;
  std::shared_ptr<gloo::transport::Device> device_;
  std::shared_ptr<gloo::transport::Context> context_;
  std::vector<Stamp> stamps_;  // by rank, as is the next
  std::vector<uint64_t> arrived_;
  std::mutex mutex_;  // for changes to pending_
  std::vector<Pending> pending_;
  std::optional<Ticker> watchdog_;
};

Transport* make_gloo(Lifeline& lifeline) { return new GlooTransport(lifeline); }

}  // namespace
}  // namespace ht

ht::MakeGloo* ht_gloo_transport(const char* version) {
  return std::string_view(version) == HT_VERSION ? ht::make_gloo : nullptr;
}

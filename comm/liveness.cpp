#include "comm/liveness.hpp"

#include <cerrno>
#include <cstdio>
#include <vector>

#include "comm/patience.hpp"
#include "runtime/error.hpp"
#include "runtime/thread.hpp"

namespace ht {
namespace {

constexpr auto kHeartbeatInterval = std::chrono::milliseconds(50);

// The kernel tells just one locker of a death, so that one records it for the others.
bool has_just_died(RankSlot& slot) {
  const int outcome = pthread_mutex_trylock(&slot.life);
  if (outcome == EOWNERDEAD) {
    slot.presence = Presence::dead;
    pthread_mutex_consistent(&slot.life);
  }
  if (outcome == 0 || outcome == EOWNERDEAD) pthread_mutex_unlock(&slot.life);
  return outcome == EOWNERDEAD;
}

}  // namespace

Liveness::Liveness(Control& control, int rank, double heartbeat_seconds)
    : control_(control), rank_(rank), heartbeat_seconds_(heartbeat_seconds) {
  Presence absent = Presence::absent;
  if (!control.ranks[rank].presence.compare_exchange_strong(absent, Presence::joining))
    fail(HT_RANK_MISMATCH, "rank ", rank, " has already joined this group; give each its own rank");
  watchdog_ = start_thread("ht-watchdog", [this] { watch(); });
}

Liveness::~Liveness() {
  {
    const std::lock_guard lock(mutex_);
    leaving_ = true;
  }
  leave_requested_.notify_all();
  watchdog_.join();
}

void Liveness::watch() {
  RankSlot& own = control_.ranks[rank_];
  pthread_mutex_lock(&own.life);
  own.presence = Presence::present;

  std::vector<uint64_t> last_beats(control_.size);
  std::vector<Patience> silences(control_.size, Patience(heartbeat_seconds_));
  std::unique_lock lock(mutex_);
  while (!leave_requested_.wait_for(lock, kHeartbeatInterval, [this] { return leaving_; })) {
    ++own.heartbeats;
    for (int peer = 0; peer < control_.size; ++peer) {
      RankSlot& slot = control_.ranks[peer];
      const bool watched = peer != rank_ && slot.presence == Presence::present;
      const uint64_t beats = slot.heartbeats;
      if (!watched || std::exchange(last_beats[peer], beats) != beats) silences[peer].renew();
      if (!watched) continue;
      if (has_just_died(slot))
        ring_everyone();
      else if (silences[peer].exhausted())
        report(HT_RANK_FAILED,
               concat("rank ", peer, " of ", control_.size, " is frozen: rank ", rank_,
                      " has had no heartbeat from it for ", heartbeat_seconds_, " s"));
    }
  }
  own.presence = Presence::left;
  pthread_mutex_unlock(&own.life);
  ring_everyone();
}

void Liveness::ring_everyone() {
  for (int rank = 0; rank < control_.size; ++rank) control_.ranks[rank].ring();
}

void Liveness::report(ht_status status, const std::string& message) {
  // Each rank writes in its own slot first, so one that dies halfway blocks nobody.
  RankSlot& own = control_.ranks[rank_];
  if (own.reporting.exchange(true)) {
    while (control_.reporter == 0) std::this_thread::yield();
    return;
  }
  own.failure_status = status;
  std::snprintf(own.failure_message, sizeof own.failure_message, "%s", message.c_str());
  int32_t nobody = 0;
  control_.reporter.compare_exchange_strong(nobody, rank_ + 1);
  ring_everyone();
}

void Liveness::fail_group(ht_status status, const std::string& message) {
  report(status, message);
  throw_if_failed();
  fail(status, message);
}

void Liveness::throw_if_failed() const {
  if (const int32_t reporter = control_.reporter; reporter != 0) {
    const RankSlot& slot = control_.ranks[reporter - 1];
    fail(slot.failure_status, slot.failure_message);
  }
}

bool Liveness::is_gone(int peer) const { return control_.ranks[peer].presence >= Presence::left; }

void Liveness::blame_gone(int peer, const std::string& doing) {
  const RankSlot& slot = control_.ranks[peer];
  fail_group(HT_RANK_FAILED, concat("rank ", peer, " of ", control_.size,
                                    slot.presence == Presence::dead ? " died" : " left the group",
                                    " after starting ", slot.collectives_started.load(),
                                    " collectives; rank ", rank_, " needed it for ", doing));
}

}  // namespace ht

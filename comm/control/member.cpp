#include "comm/control/member.hpp"

#include <poll.h>

#include "comm/control/ticker.hpp"

namespace ht {
namespace {

Error unreadable(int rank) {
  return {HT_RANK_FAILED, concat("rank ", rank, " could not read a control message")};
}

}  // namespace

Member::Member(const Terms& terms, Journal& journal, Failure& failure)
    : journal_(journal), failure_(failure) {
  rank = terms.rank;
  size = terms.size;
  if (rank == 0) {
    auto [own, hubs] = Socket::connected_pair();
    connection_ = Connection(std::move(own));
    hub_ = std::make_unique<Hub>(terms, std::move(hubs));
    heartbeat_seconds_ = terms.limits.heartbeat;
    join_seconds = terms.limits.join;
  } else {
    dial(terms);
  }
  until_beat_ = Patience(beat_interval(heartbeat_seconds_));
  thread_ = start_thread("ht-control", [this] { serve(); });
}

Member::~Member() {
  leave();
  {
    const Lock lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Member::dial(const Terms& terms) {
  std::string problem;
  int pause = 1;                      // in milliseconds
  constexpr double kLongestTry = 30;  // with a name server that does not answer
  for (Patience patience(terms.limits.join, kLongestTry); !patience.exhausted();
       poll(nullptr, 0, pause)) {
    pause = std::min(2 * pause, 100);
    connection_ = Connection(terms.endpoint.dial(problem));
    if (!connection_.socket()) continue;
    connection_.post(Letter(Topic::hello)
                         .word(kProtocol)
                         .text(terms.token)
                         .word(rank)
                         .word(size)
                         .text(host_identity())
                         .text(terms.settings));
    if (await_admission(patience)) return;
    problem = "something else answers there";
  }
  fail(HT_TIMEOUT, "rank 0 did not open the group '", terms.endpoint.text(), "' in the ",
       terms.limits.join, " s that rank ", rank, " waited (", problem,
       "); check that it was started, with the same ",
       terms.endpoint.is_tcp() ? "address" : "name");
}

bool Member::await_admission(Patience& patience) try {
  for (bool is_open = true; is_open && !patience.exhausted();) {
    connection_.flush();
    connection_.socket().wait(connection_.awaited_events(), kTick.count());
    is_open = connection_.receive(kMaxHelloBytes);
    std::optional<Reader> answer = connection_.next(kMaxHelloBytes);
    if (!answer) continue;
    if (answer->topic() == Topic::failure) throw answer->failure();
    if (answer->topic() != Topic::admitted) return false;
    heartbeat_seconds_ = answer->seconds();
    join_seconds = answer->seconds();
    return true;
  }
  return false;
} catch (const Garbled&) {
  return false;
}

void Member::wait_until(Lock& lock, const std::function<bool()>& is_done) {
  changed_.wait(lock, [&] { return is_done() || failure_.is_set() || calls_before_hub_left_; });
  if (is_done()) return;
  failure_.throw_if_set();
  fail(HT_RANK_FAILED, "rank 0 of ", size, " left the group before rank ", rank, " had set it up");
}

void Member::wait_for_everyone() {
  Lock lock(mutex_);
  wait_until(lock, [this] { return is_welcome_; });
}

std::vector<std::string> Member::trade(const std::vector<std::string>& offer) {
  Lock lock(mutex_);
  connection_.post(Letter(Topic::trade).texts(offer));
  connection_.flush();
  wait_until(lock, [this] { return traded_.has_value(); });
  return std::exchange(traded_, std::nullopt).value();
}

Ballots Member::vote(const Party& party, std::span<const int64_t> ballot) {
  Lock lock(mutex_);
  const auto [calls, place] = journal_.position();
  if (connection_.socket()) {
    introduce(party);
    connection_.post(Letter(Topic::vote).word(party.id).word(calls).text(place).words(ballot));
    connection_.flush();
  }
  wait_until(lock, [this] { return ballots_ || calls_before_hub_left_; });
  if (!ballots_)
    fail(HT_RANK_FAILED, "rank 0 of ", size, " left the group, but rank ", rank, " needed it for ",
         kVoteLabel, at_place(place));
  if (ballots_->size() != party.ranks.size()) throw unreadable(rank);
  return std::exchange(ballots_, std::nullopt).value();
}

void Member::warn(std::string text) {
  const Lock lock(mutex_);
  warnings_.push_back(std::move(text));
}

void Member::fail_job(const Error& error) {
  const Lock lock(mutex_);
  if (!failure_.set(error)) return;
  connection_.post_last_words(error);
  connection_.flush();
  changed_.notify_all();
}

void Member::suspect(const Error& symptom) {
  {
    const Lock lock(mutex_);
    report();
  }
  failure_.wait_for(kVerdictWait);
  fail_job(symptom);
}

void Member::leave() {
  Lock lock(mutex_);
  if (std::exchange(is_leaving_, true)) return;
  try {
    report();
    connection_.post(Letter(Topic::leave));
    connection_.flush();
  } catch (const std::bad_alloc&) {
    failure_.set(kOutOfMemory);
  }
  // To hang up first would look like a death. The hub's silence, or any failure, ends the wait too.
  changed_.wait(lock, [this] { return !connection_.socket(); });
}

std::vector<std::string> Member::take_warnings() {
  const Lock lock(mutex_);
  return std::exchange(warnings_, {});
}

void Member::serve() {
  Patience silence(heartbeat_seconds_);
  Lock lock(mutex_);
  // The hub's first messages may have come with the admission.
  for (bool is_first = true; !is_stopping_; is_first = false) {
    if (!connection_.socket()) {
      changed_.wait_for(lock, kTick);
    } else if (!is_first) {
      const short events = connection_.awaited_events();
      lock.unlock();
      connection_.socket().wait(events, kTick.count());
      lock.lock();
    }
    try {
      listen(silence);
    } catch (const Error& error) {
      // The hub may only be frozen, and should not blame us when it wakes.
      if (failure_.set(error)) connection_.post_last_words(error);
    } catch (const std::bad_alloc&) {
      failure_.set(kOutOfMemory);
    } catch (const std::exception&) {
      failure_.set(unreadable(rank));
    }
    if (failure_.is_set()) {
      connection_.flush();
      connection_ = Connection();
    }
    changed_.notify_all();
  }
}

void Member::listen(Patience& silence) {
  if (connection_.socket()) {
    const bool is_open = connection_.receive(kMaxMessageBytes);
    while (std::optional<Reader> message = connection_.next(kMaxMessageBytes)) {
      silence.renew();
      handle(*message);
    }
    if (calls_before_hub_left_ || (!is_open && is_leaving_))
      connection_ = Connection();
    else if (!is_open)
      fail(HT_RANK_FAILED, "rank 0 of ", size, " died, or its connection to rank ", rank, " broke");
    else if (silence.exhausted())
      fail(HT_RANK_FAILED, "rank 0 of ", size, " is frozen or unreachable: rank ", rank,
           " has had no heartbeat from it for ", heartbeat_seconds_, " s");
    else
      report();
  }
  if (!calls_before_hub_left_) return;
  if (const std::optional<Call> call = journal_.call_beyond(*calls_before_hub_left_))
    fail(HT_RANK_FAILED, "rank 0 of ", size, " left the group, but rank ", rank, " needed it for ",
         describe(*call, size));
}

void Member::handle(Reader& message) {
  switch (message.topic()) {
    case Topic::admitted:
    case Topic::beat: return;
    case Topic::welcome:
      if (is_welcome_) throw Garbled();  // others now read these fields without the lock
      is_one_host = message.word() != 0;
      own_address = message.text();
      if (own_address.empty()) own_address = connection_.socket().own_address();
      is_welcome_ = true;
      return;
    case Topic::trade: {
      // Checked before it is kept, since whoever waits for it takes it even after a failure.
      std::vector<std::string> texts = message.texts();
      if (std::ssize(texts) != size) throw Garbled();
      traded_ = std::move(texts);
      return;
    }
    case Topic::vote: {
      Ballots distinct(message.length()), all;
      for (std::vector<int64_t>& ballot : distinct) ballot = message.words();
      for (const uint64_t index : message.words()) {
        // Each is a copy, so a short message with more than the job has could fill the memory.
        if (index >= distinct.size() || std::ssize(all) == size) throw Garbled();
        all.push_back(distinct[index]);
      }
      ballots_ = std::move(all);
      return;
    }
    case Topic::warning:
      // With no listener, nobody takes them.
      if (constexpr size_t kMost = 16; warnings_.size() < kMost)
        warnings_.emplace_back(message.text());
      return;
    case Topic::leave: calls_before_hub_left_ = message.word(); return;
    case Topic::failure: throw message.failure();
    default: throw Garbled();
  }
}

void Member::introduce(const Party& party) {
  if (parties_told_.insert(party.id).second)
    connection_.post(
        Letter(Topic::party).words(party.ranks).text(party.name).seconds(party.late_seconds));
}

void Member::report() {
  if (!connection_.socket()) return;
  const Journal::State state = journal_.report([this](const Call& call) {
    Letter letter(Topic::call);
    letter.text(call.place).word(call.meetings.size());
    for (const auto& [party, signature, number] : call.meetings) {
      introduce(*party);
      letter.word(party->id).text(signature.label).word(signature.digest);
      letter.words(signature.sent).words(signature.expected);
    }
    connection_.post(letter);
  });
  if (until_beat_.exhausted() || state != state_told_) {
    connection_.post(
        Letter(Topic::beat).word(state.finished).text(state.long_work).text(state.place));
    state_told_ = state;
    until_beat_.renew();
  }
  connection_.flush();
}

}  // namespace ht

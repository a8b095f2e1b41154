#include "comm/control/hub.hpp"

#include <poll.h>

#include <algorithm>

#include "comm/control/ticker.hpp"

namespace ht {
namespace {

// Takes as long wherever they differ.
bool is_same_secret(std::string_view given, std::string_view own) {
  size_t difference = given.size() ^ own.size();
  for (size_t i = 0; i < std::min(given.size(), own.size()); ++i) difference |= given[i] ^ own[i];
  return difference == 0;
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  return line;
}

void compare_settings(int rank, std::string_view own, std::string_view first) {
  while (!own.empty() || !first.empty())
    if (const auto line = take_line(own), expected = take_line(first); line != expected)
      fail(HT_RANK_MISMATCH, "rank ", rank, " has '", line, "', but rank 0 has '", expected,
           "'; give all ranks the same");
}

}  // namespace

Hub::Hub(const Terms& terms, Socket to_rank_zero)
    : terms_(terms),
      listener_(terms.endpoint.listen()),
      ledger_(terms.size, terms.limits),
      joining_(terms.limits.join),
      trading_(terms.limits.join),
      lingering_(terms.limits.late),
      until_review_(std::chrono::duration<double>(kTick).count() / 2),
      until_beat_(beat_interval(terms.limits.heartbeat)) {
  for (int rank = 0; rank < terms.size; ++rank)
    seats_.push_back({Patience(terms.limits.heartbeat)});
  seat(0, Connection(std::move(to_rank_zero)), host_identity(), terms.settings);
  thread_ = start_thread("ht-hub", [this] { serve(); });
}

void Hub::serve() {
  try {
    while (!may_close()) listen_for_a_tick();
    for (int rank = 0; rank < terms_.size; ++rank)
      seats_[rank].connection.post(Letter(Topic::leave).word(ledger_.finished(rank)));
  } catch (const Error& failure) {
    for (Seat& seat : seats_) seat.connection.post_last_words(failure);
  } catch (const std::bad_alloc&) {  // hanging up tells them
  } catch (const std::exception& error) {
    tell_all(Letter::of({HT_INTERNAL, concat("rank 0's control thread failed: ", error.what())}));
  }
  hang_up();
}

void Hub::listen_for_a_tick() {
  std::vector<pollfd> awaited;
  for (Seat& seat : seats_) {
    seat.connection.flush();
    awaited.push_back({seat.connection.socket().get(), seat.connection.awaited_events()});
  }
  awaited.push_back({listener_.get(), POLLIN});
  for (const Connection& stranger : strangers_)
    awaited.push_back({stranger.socket().get(), POLLIN});
  // poll refuses more entries than the process may open files, even empty ones.
  std::vector<pollfd> open = awaited;
  std::erase_if(open, [](const pollfd& each) { return each.fd < 0; });
  // A poll's cost grows with the ranks, so a large job lets reports gather between two.
  constexpr std::chrono::microseconds kPausePerRank(10);
  std::this_thread::sleep_for(terms_.size * kPausePerRank);
  poll(open.data(), open.size(), kTick.count());

  auto result = open.begin();
  for (int rank = 0; rank < terms_.size; ++rank)
    if (awaited[rank].fd >= 0 && ((result++)->revents & ~POLLOUT) != 0) hear(rank);
  if (listener_) accept_strangers();
  if (until_review_.exhausted()) {
    until_review_.renew();
    review();
  }
}

void Hub::accept_strangers() {
  // A rank says hello at once, and dials again if it is dropped, so the longest silent can go.
  constexpr size_t kMostStrangers = 128;
  for (size_t taken = 0; taken < kMostStrangers / 2; ++taken) {
    Socket caller = listener_.accept();
    if (!caller) break;
    strangers_.emplace_back(std::move(caller));
    if (strangers_.size() > kMostStrangers) strangers_.pop_front();
  }
  strangers_.remove_if([this](Connection& stranger) { return is_done_with(stranger); });
  if (ranks_that_are(Presence::absent).empty()) welcome_all();
}

bool Hub::is_done_with(Connection& stranger) try {
  const bool is_open = stranger.receive(kMaxHelloBytes);
  std::optional<Reader> hello = stranger.next(kMaxHelloBytes);
  if (!hello || !is_open) return !is_open;
  int rank = 0;
  if (const std::optional<Error> objection = object_to(*hello, rank)) {
    stranger.post(Letter::of(*objection));
    stranger.flush();
  } else {
    const std::string host(hello->text()), settings(hello->text());
    seat(rank, std::move(stranger), host, settings);
    hear(rank);  // whatever came with the hello, which no poll would announce
  }
  return true;
} catch (const Garbled&) {
  return true;
}

// Whoever is turned away, the group may still form without them.
std::optional<Error> Hub::object_to(Reader& hello, int& rank) const {
  const uint64_t protocol = hello.word();
  if (hello.topic() != Topic::hello || protocol >> 8 != kProtocol >> 8) throw Garbled();
  if (protocol != kProtocol)
    return Error(HT_RANK_MISMATCH,
                 "rank 0 runs another version of halotile; use one version on all ranks");
  if (!is_same_secret(hello.text(), terms_.token))
    return Error(HT_RANK_MISMATCH,
                 "rank 0 has another token, so it may be another job's; give all ranks the same "
                 "token, and each job its own address");
  const uint64_t claimed = hello.word(), size = hello.word();
  if (claimed >= size) throw Garbled();
  if (size != seats_.size())
    return Error(HT_RANK_MISMATCH,
                 concat("rank ", claimed, " has size = ", size, ", but rank 0 has ", terms_.size,
                        "; give all ranks the same size"));
  if (seats_[claimed].presence != Presence::absent)
    return Error(
        HT_RANK_MISMATCH,
        concat("rank ", claimed, " has already joined this group; give each its own rank"));
  rank = static_cast<int>(claimed);
  return std::nullopt;
}

void Hub::seat(int rank, Connection connection, std::string_view host, std::string_view settings) {
  connection.post(
      Letter(Topic::admitted).seconds(terms_.limits.heartbeat).seconds(terms_.limits.join));
  seats_[rank] = {Patience(terms_.limits.heartbeat), Presence::present, std::move(connection),
                  std::string(host), std::string(settings)};
}

void Hub::welcome_all() {
  // First, so that the ranks can use the address again as soon as they are released.
  listener_ = Socket();
  strangers_.clear();
  for (int rank = 1; rank < terms_.size; ++rank)
    compare_settings(rank, seats_[rank].settings, seats_[0].settings);
  // Ranks beside rank 0 may have dialled a loopback number, which other hosts cannot use.
  const auto remote =
      std::ranges::find_if(seats_, [&](const Seat& seat) { return seat.host != seats_[0].host; });
  const bool is_one_host = remote == seats_.end();
  const std::string outward = is_one_host ? "127.0.0.1" : remote->connection.socket().own_address();
  for (Seat& seat : seats_)
    seat.connection.post(Letter(Topic::welcome)
                             .word(is_one_host ? 1 : 0)
                             .text(seat.host == seats_[0].host ? outward : ""));
}

void Hub::hear(int rank) try {
  Seat& seat = seats_[rank];
  const bool is_open = seat.connection.receive(kMaxMessageBytes);
  seat.silence.renew();
  while (std::optional<Reader> message = seat.connection.next(kMaxMessageBytes))
    handle(rank, *message);
  if (!is_open && seat.presence == Presence::present)
    fail(HT_RANK_FAILED, "rank ", rank, " of ", terms_.size, " died, or its connection broke",
         listener_ ? ", while it waited for the group to form" : ". " + ledger_.whereabouts(rank));
  // Rank 0 still listens, for the end of its wait.
  if (!is_open || (seat.presence == Presence::left && rank != 0)) seat.connection = Connection();
} catch (const Garbled&) {
  fail(HT_RANK_FAILED, "rank ", rank, " of ", terms_.size, " sent a garbled control message");
}

void Hub::handle(int rank, Reader& message) {
  switch (message.topic()) {
    case Topic::party: return ledger_.add_party(message);
    case Topic::call: return ledger_.add_call(rank, message);
    case Topic::vote:
      if (const auto tally = ledger_.add_vote(rank, message)) announce(*tally);
      return;
    case Topic::failure: throw message.failure();
    case Topic::beat:
      return ledger_.update(
          rank, {message.word(), std::string(message.text()), std::string(message.text())});
    case Topic::trade:
      if (const size_t count = seats_[rank].offer.emplace(message.texts()).size();
          count != 1 && count != seats_.size())
        throw Garbled();
      return complete_trade();
    case Topic::leave: seats_[rank].presence = Presence::left; return ledger_.mark_left(rank);
    default: throw Garbled();
  }
}

void Hub::complete_trade() {
  if (!std::ranges::all_of(seats_, [](const Seat& seat) { return seat.offer.has_value(); })) return;
  for (size_t to = 0; to < seats_.size(); ++to) {
    std::vector<std::string> texts;
    texts.reserve(seats_.size());
    for (const Seat& from : seats_)
      texts.push_back(from.offer.value()[from.offer.value().size() == 1 ? 0 : to]);
    seats_[to].connection.post(Letter(Topic::trade).texts(texts));
  }
  for (Seat& seat : seats_) seat.offer.reset();
  trading_.renew();
}

// Ranks mostly vote alike, so the answer hardly grows with their number.
void Hub::announce(const Ledger::Tally& tally) {
  std::map<std::vector<int64_t>, int64_t> numbers;
  for (const std::vector<int64_t>& ballot : tally.ballots) numbers.try_emplace(ballot);
  Letter letter(Topic::vote);
  letter.word(numbers.size());
  for (int64_t next = 0; auto& [ballot, number] : numbers) {
    letter.words(ballot);
    number = next++;
  }
  std::vector<int64_t> cast;
  cast.reserve(tally.ballots.size());
  for (const std::vector<int64_t>& ballot : tally.ballots) cast.push_back(numbers[ballot]);
  letter.words(cast);
  for (const int64_t rank : tally.party->ranks) seats_[rank].connection.post(letter);
}

void Hub::review_set_up() {
  if (listener_ && joining_.exhausted())
    fail(HT_TIMEOUT, name_ranks(ranks_that_are(Presence::absent)), " of ", terms_.size,
         " did not join the group '", terms_.endpoint.text(), "' within ", terms_.limits.join,
         " s");
  std::vector<int64_t> stuck;
  for (int rank = 0; rank < terms_.size; ++rank)
    if (!seats_[rank].offer) stuck.push_back(rank);
  if (stuck.size() == seats_.size()) trading_.renew();
  if (trading_.exhausted())
    fail(HT_TIMEOUT, name_ranks(stuck), " of ", terms_.size,
         " joined, but did not set up its devices and memory within ", terms_.limits.join,
         " s; look there, or raise HALOTILE_JOIN_SECONDS");
}

void Hub::review() {
  review_set_up();
  std::vector<int64_t> silent;
  for (const int64_t rank : ranks_that_are(Presence::present))
    if (seats_[rank].silence.exhausted()) silent.push_back(rank);
  if (!silent.empty()) {
    // A host that is cut off takes its ranks at about, but not quite, the same time.
    for (const int64_t rank : ranks_that_are(Presence::present))
      if (seats_[rank].silence.waited() > 0.75 * terms_.limits.heartbeat &&
          std::ranges::count(silent, rank) == 0)
        silent.push_back(rank);
    fail(HT_RANK_FAILED, name_ranks(silent), " of ", terms_.size,
         silent.size() == 1 ? " is" : " are",
         " frozen or unreachable: rank 0 has had no heartbeat for ", terms_.limits.heartbeat,
         " s. ", ledger_.whereabouts(static_cast<int>(silent[0])));
  }
  for (const Ledger::Warning& warning : ledger_.review())
    for (const int64_t rank : warning.audience)
      seats_[rank].connection.post(Letter(Topic::warning).text(warning.text));
  if (until_beat_.exhausted()) {
    until_beat_.renew();
    tell_all(Letter(Topic::beat));
  }
}

// Two ranks that remain may still call each other. One alone can only finish what it is in.
bool Hub::may_close() {
  if (seats_[0].presence != Presence::left) return false;
  const std::vector<int64_t> rest = ranks_that_are(Presence::present);
  if (rest.empty()) return true;
  if (const auto last = static_cast<int>(rest[0]); rest.size() == 1)
    if (!ledger_.is_in_call(last) && !ledger_.is_awaited(last)) return true;
  const auto is_active = [this](int64_t rank) {
    return ledger_.is_busy(static_cast<int>(rank)) || ledger_.is_in_call(static_cast<int>(rank));
  };
  if (std::ranges::any_of(rest, is_active)) {
    lingering_.renew();
    farewell_warnings_ = 0;
  }
  if (lingering_.waited() > (farewell_warnings_ + 1) * terms_.limits.warning) {
    ++farewell_warnings_;
    seats_[0].connection.post(Letter(Topic::warning)
                                  .text(concat("rank 0 is done, but watches over the others, so it "
                                               "waits for ",
                                               name_ranks(rest), " to leave")));
  }
  return lingering_.exhausted();
}

void Hub::tell_all(const Letter& letter) {
  for (Seat& seat : seats_) seat.connection.post(letter);
}

// Closing a socket that has unread bytes resets it, which could lose our last words.
void Hub::hang_up() {
  listener_ = Socket();
  strangers_.clear();
  constexpr double kSeconds = 0.3;
  bool any_open = true;
  for (Patience patience(kSeconds); any_open && !patience.exhausted(); poll(nullptr, 0, 1)) {
    any_open = false;
    for (Seat& seat : seats_) {
      if (!seat.connection.socket()) continue;
      seat.connection.finish();
      if (seat.connection.discard())
        any_open = true;
      else
        seat.connection = Connection();
    }
  }
  seats_.clear();
}

std::vector<int64_t> Hub::ranks_that_are(Presence presence) const {
  std::vector<int64_t> ranks;
  for (int rank = 0; rank < terms_.size; ++rank)
    if (seats_[rank].presence == presence) ranks.push_back(rank);
  return ranks;
}

}  // namespace ht

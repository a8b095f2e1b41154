#include "comm/control/ledger.hpp"

#include <algorithm>
#include <cmath>

namespace ht {
namespace {

// For the rest of a party to show which side of a disagreement is the odd one.
constexpr double kSecondsForWitnesses = 0.3;

std::string seconds_text(double seconds) { return concat(std::round(seconds * 10) / 10, " s"); }

}  // namespace

Ledger::Ledger(int size, Limits limits)
    : size_(size), limits_(limits), ranks_(size, {new_clock()}) {}

void Ledger::add_party(Reader& message) {
  const auto party = std::make_shared<const Party>(
      Party{message.words(), std::string(message.text()), message.seconds()});
  if (accounts_.contains(party->id)) return;
  Account account{.party = party, .clock = new_clock(party.get())};
  for (const int64_t rank : party->ranks)
    if (rank < 0 || rank >= size_ || !account.started.emplace(rank, 0).second) throw Garbled();
  accounts_.emplace(party->id, std::move(account));
}

Ledger::Account& Ledger::account_of(int rank, uint64_t party) {
  const auto found = accounts_.find(party);
  if (found == accounts_.end() || !found->second.started.contains(rank)) throw Garbled();
  return found->second;
}

void Ledger::add_call(int rank, Reader& message) {
  Rank& caller = ranks_[rank];
  ++caller.started;
  caller.clock = new_clock();
  caller.settling.renew();
  caller.latest.place = message.text();
  const size_t meetings = message.length();
  if (meetings == 0) throw Garbled();
  caller.latest.meetings.resize(meetings);
  for (Meeting& meeting : caller.latest.meetings) {
    Account& account = account_of(rank, message.word());
    meeting.party = account.party;
    meeting.number = ++account.started[rank];
    Signature& said = meeting.signature;
    said.label = message.text();
    said.digest = message.word();
    said.sent = message.words();
    said.expected = message.words();

    if (account.open.empty()) account.clock = new_clock(account.party.get());
    if (meeting.number > account.settled + account.open.size()) account.open.emplace_back();
    Round& round = account.open[meeting.number - account.settled - 1];
    if (round.is_vote()) throw Garbled();
    auto faction = std::ranges::find_if(round.factions, [&](const Faction& each) {
      return each.digest == said.digest && each.label == said.label;
    });
    if (faction == round.factions.end()) {
      faction = round.factions.insert(faction, {said.label, said.digest, caller.latest.place});
      if (&round == &account.open.front()) account.clock = new_clock(account.party.get());
    }
    faction->ranks.push_back(rank);
    const std::vector<int64_t>& party = account.party->ranks;
    if (!said.sent.empty()) {
      if (said.sent.size() != party.size() || said.expected.size() != party.size()) throw Garbled();
      round.with_counts[std::ranges::find(party, rank) - party.begin()] = said;
    }
    if (++round.present == party.size()) settle(account);
  }
}

std::optional<Ledger::Tally> Ledger::add_vote(int rank, Reader& message) {
  Account& account = account_of(rank, message.word());
  if (account.started[rank]++ != account.settled) throw Garbled();
  ranks_[rank].made_before_vote = message.word();
  const std::string place(message.text());
  const std::vector<int64_t>& party = account.party->ranks;
  if (account.open.empty()) {
    account.clock = new_clock(account.party.get());
    account.open.push_back(
        {.factions = {{kVoteLabel, 0, place}}, .ballots = Ballots(party.size())});
  }
  Round& round = account.open.front();
  if (!round.is_vote()) throw Garbled();
  round.factions.front().ranks.push_back(rank);
  round.ballots[std::ranges::find(party, rank) - party.begin()] = message.words();
  if (++round.present < party.size()) return std::nullopt;
  Tally tally{account.party, std::move(round.ballots)};
  settle(account);
  return tally;
}

void Ledger::update(int rank, Journal::State state) { ranks_[rank].state = std::move(state); }

void Ledger::settle(Account& account) {
  if (account.open.front().factions.size() > 1) report_disagreement(account);
  check_counts(account);
  account.open.pop_front();
  ++account.settled;
  account.clock = new_clock(account.party.get());
}

void Ledger::check_counts(const Account& account) const {
  const auto& all = account.open.front().with_counts;
  const std::vector<int64_t>& ranks = account.party->ranks;
  for (const auto& [from, sender] : all)
    for (const auto& [to, receiver] : all)
      if (sender.sent[to] != receiver.expected[from])
        fail(HT_RANK_MISMATCH, "ranks disagree in ", name_round(account), ": rank ", ranks[to],
             " called ", receiver.label, ", but rank ", ranks[from], " sends it ", sender.sent[to],
             " bytes where it expects ", receiver.expected[from]);
}

void Ledger::report_disagreement(const Account& account) const {
  std::vector<Faction> factions = account.open.front().factions;
  std::ranges::sort(factions, {}, [](const Faction& each) {
    return std::pair(each.ranks.size(), std::ranges::min(each.ranks));
  });
  const Faction &odd = factions.front(), &usual = factions.back();
  const std::string opening =
      concat("ranks disagree in ", name_round(account), ": ", name_ranks(odd.ranks), " called ",
             odd.label, at_place(odd.place));
  if (odd.label == usual.label)
    fail(HT_RANK_MISMATCH, opening, " with other counts, shapes or parameters than ",
         name_ranks(usual.ranks));
  fail(HT_RANK_MISMATCH, opening, ", but ", name_ranks(usual.ranks), " called ", usual.label,
       at_place(usual.place), factions.size() > 2 ? ", and the rest something else again" : "");
}

std::string Ledger::name_round(const Account& account) const {
  return name_meeting(*account.party, account.settled + 1, size_);
}

std::string Ledger::describe_round(const Account& account) const {
  const Faction& first = account.open.front().factions.front();
  return concat(name_round(account), ", ", first.label, at_place(first.place));
}

bool Ledger::is_awaited(int rank) const {
  return std::ranges::any_of(accounts_, [rank](const auto& entry) {
    const Account& account = entry.second;
    const auto own = account.started.find(rank);
    return own != account.started.end() && own->second < account.settled + account.open.size();
  });
}

std::string Ledger::whereabouts(int rank) const {
  const Rank& it = ranks_[rank];
  const bool has_moved = !it.state.place.empty() && it.state.place != it.latest.place;
  return concat("Rank ", rank,
                it.started == 0    ? " has started no collective"
                : is_in_call(rank) ? " was last seen in " + describe(it.latest, size_)
                                   : " last finished " + describe(it.latest, size_),
                has_moved ? ", and has since come to " + it.state.place : "", ".");
}

std::vector<int64_t> Ledger::absentees(const Account& account) {
  std::vector<int64_t> absent;
  for (const auto& [rank, started] : account.started)
    if (started == account.settled) absent.push_back(rank);
  return absent;
}

// On a GPU, stamps follow all of a call's data. So each peer of a batch of messages also waits for
// the others, unless NCCL has buffered what is theirs.
void Ledger::pass_on_waits_of_batches() {
  std::vector<std::pair<Rank*, Account*>> further_waits;
  for (int rank = 0; rank < size_; ++rank) {
    Rank& it = ranks_[rank];
    if (!is_in_call(rank) || !it.settling.exhausted()) continue;
    for (const Meeting& meeting : it.latest.meetings) {
      const std::vector<int64_t>& pair = meeting.party->ranks;
      if (pair.size() != 2 || !meeting.signature.label.ends_with(kOnGpu)) continue;
      const Rank& peer = ranks_[pair[pair[0] == rank ? 1 : 0]];
      const auto is_same = [&](const Meeting& each) {
        return each.party == meeting.party && each.number == meeting.number;
      };
      if (std::ranges::none_of(peer.latest.meetings, is_same)) continue;
      for (Account* account : peer.waits_in) further_waits.emplace_back(&it, account);
    }
  }
  for (const auto& [rank, account] : further_waits) rank->waits_in.push_back(account);
  is_held_by_batch_ = !further_waits.empty();
}

const std::set<int64_t>& Ledger::trace_holders(const Account& account) {
  if (const auto again = std::ranges::find(trail_, &account); again != trail_.end()) {
    constexpr int kMostNamed = 6;
    std::string circle;
    for (auto each = again; each != trail_.end() && each - again < kMostNamed; ++each)
      circle += concat(each == again ? "" : "; ",
                       name_ranks((*each)->open.front().factions.front().ranks), " called ",
                       describe_round(**each), ", and that needs ", name_ranks(absentees(**each)));
    fail(
        HT_RANK_MISMATCH, "ranks wait for each other: ", circle,
        is_held_by_batch_
            ? ". On GPUs, a batch of messages holds each of its peers until all have come; split it"
            : ". Make the calls in one order on all ranks");
  }
  if (const auto known = holders_.find(&account); known != holders_.end()) return known->second;
  trail_.push_back(&account);
  std::set<int64_t> holders;
  for (const int64_t absent : absentees(account)) {
    if (ranks_[absent].waits_in.empty()) holders.insert(absent);
    for (const Account* further : ranks_[absent].waits_in) {
      const std::set<int64_t>& theirs = trace_holders(*further);
      holders.insert(theirs.begin(), theirs.end());
    }
  }
  trail_.pop_back();
  return holders_[&account] = std::move(holders);
}

bool Ledger::is_warning_due(Clock& clock) const {
  if (clock.patience.waited() < (clock.warnings + 1) * limits_.warning) return false;
  ++clock.warnings;
  return true;
}

std::optional<Ledger::Warning> Ledger::review_round(Account& account) {
  const Round& round = account.open.front();
  const bool too_long = account.clock.patience.exhausted();
  if (round.factions.size() > 1) {
    if (account.clock.patience.waited() > kSecondsForWitnesses) report_disagreement(account);
    return std::nullopt;
  }
  const std::vector<int64_t>& waiters = round.factions.front().ranks;
  for (const int64_t absent : absentees(account))
    if (ranks_[absent].has_left)
      fail(HT_RANK_FAILED, "rank ", absent, " of ", size_, " left the group, but ",
           name_ranks(waiters), " needed it for ", describe_round(account), ". ",
           whereabouts(static_cast<int>(absent)));

  const std::set<int64_t>& holders = trace_holders(account);
  const auto busy = std::ranges::find_if(
      holders, [this](int64_t rank) { return is_busy(static_cast<int>(rank)); });
  const bool is_excused = busy != holders.end();
  // The limit starts afresh when the long work ends.
  if (std::exchange(account.clock.is_excused, is_excused) && !is_excused) {
    account.clock = new_clock(account.party.get());
    return std::nullopt;
  }
  const bool fails = too_long && !is_excused;
  if (!fails && !is_warning_due(account.clock)) return std::nullopt;

  const std::string wait =
      concat(name_ranks(waiters), waiters.size() == 1 ? " has" : " have", " waited ",
             seconds_text(account.clock.patience.waited()), " in ", describe_round(account), ". ");
  if (is_excused)
    return Warning{
        concat("rank ", *busy, " of ", size_, " is busy (", ranks_[*busy].state.long_work,
               "): ", wait, whereabouts(static_cast<int>(*busy))),
        waiters};
  const std::string text = concat(name_ranks({holders.begin(), holders.end()}), " of ", size_,
                                  holders.size() == 1 ? " is" : " are", " alive but late: ", wait,
                                  whereabouts(static_cast<int>(*holders.begin())));
  if (fails)
    fail(HT_TIMEOUT, text, " If it has long work, declare that, or raise HALOTILE_LATE_SECONDS.");
  return Warning{text, waiters};
}

std::optional<Ledger::Warning> Ledger::review_transfer(int rank) {
  Rank& it = ranks_[rank];
  if (!is_in_call(rank) || !it.waits_in.empty() || it.has_left) {
    it.clock = new_clock();
    return std::nullopt;
  }
  const bool too_long = it.clock.patience.exhausted();
  if (!too_long && !is_warning_due(it.clock)) return std::nullopt;
  const std::string text =
      concat("rank ", rank, " of ", size_, " has been in ", describe(it.latest, size_), " for ",
             seconds_text(it.clock.patience.waited()),
             " since all its ranks started it; check the network and the devices between them");
  if (too_long) fail(HT_TIMEOUT, text);
  return Warning{text, {rank}};
}

std::vector<Ledger::Warning> Ledger::review() {
  holders_.clear();
  for (Rank& rank : ranks_) rank.waits_in.clear();
  for (auto& [id, account] : accounts_) {
    if (account.open.empty()) continue;
    const Round& round = account.open.front();
    for (const Faction& faction : round.factions)
      for (const int64_t rank : faction.ranks)
        // A vote holds the host, whose streams may yet start the calls that it made before.
        if (Rank& it = ranks_[rank]; !round.is_vote() || it.started >= it.made_before_vote)
          it.waits_in.push_back(&account);
  }
  pass_on_waits_of_batches();

  std::vector<Warning> warnings;
  for (auto& [id, account] : accounts_)
    if (!account.open.empty())
      if (auto warning = review_round(account)) warnings.push_back(std::move(*warning));
  for (int rank = 0; rank < size_; ++rank)
    if (auto warning = review_transfer(rank)) warnings.push_back(std::move(*warning));
  return warnings;
}

}  // namespace ht

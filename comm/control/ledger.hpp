// The hub's account of who has started which call. From it follows who disagrees, who is late, and
// who can never go on. Each method throws the job's failure if it finds one.
//
// A rank runs its calls in order, and finishes none before its whole party has started it. So a
// circle of ranks that wait for each other is a deadlock, however stale their reports are.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "comm/control/connection.hpp"
#include "comm/control/journal.hpp"
#include "comm/control/patience.hpp"
#include "comm/control/terms.hpp"

namespace ht {

class Ledger {
 public:
  Ledger(int size, Limits limits);

  // These two read what Member writes.
  void add_party(Reader& message);
  void add_call(int rank, Reader& message);
  struct Tally {
    std::shared_ptr<const Party> party;
    Ballots ballots;
  };
  // Likewise. Returns the vote once it is complete.
  std::optional<Tally> add_vote(int rank, Reader& message);
  void update(int rank, Journal::State state);
  void mark_left(int rank) { ranks_[rank].has_left = true; }

  struct Warning {
    std::string text;
    std::vector<int64_t> audience;
  };
  // Call at every tick.
  std::vector<Warning> review();

  uint64_t finished(int rank) const { return ranks_[rank].state.finished; }
  bool is_in_call(int rank) const { return finished(rank) < ranks_[rank].started; }
  bool is_busy(int rank) const { return !ranks_[rank].state.long_work.empty(); }
  // Whether another rank has started a call with it that it has not.
  bool is_awaited(int rank) const;
  // A sentence.
  std::string whereabouts(int rank) const;

 private:
  // A wait, which is mentioned from time to time until it is too long.
  struct Clock {
    Patience patience;
    int warnings = 0;
    bool is_excused = false;  // by long work
  };
  // The ranks that said the same.
  struct Faction {
    std::string label;
    uint64_t digest;
    std::string place;  // of the first
    std::vector<int64_t> ranks;
  };
  struct Round {
    std::vector<Faction> factions;
    size_t present = 0;
    std::map<int64_t, Signature> with_counts;  // by place in the party
    Ballots ballots;                           // likewise, in a vote
    bool is_vote() const { return !ballots.empty(); }
  };
  struct Account {
    std::shared_ptr<const Party> party;
    std::map<int64_t, uint64_t> started;  // by rank
    uint64_t settled = 0;
    std::deque<Round> open;
    Clock clock;  // of the first open round
  };
  struct Rank {
    Clock clock;           // of a call that all have started
    Patience settling{1};  // by when the report of a call's end would have come
    Journal::State state;
    Call latest;
    uint64_t started = 0;
    uint64_t made_before_vote = 0;
    bool has_left = false;
    std::vector<Account*> waits_in;  // as of the latest review
  };

  Account& account_of(int rank, uint64_t party);
  void settle(Account& account);
  void check_counts(const Account& account) const;
  [[noreturn]] void report_disagreement(const Account& account) const;
  std::string name_round(const Account& account) const;
  std::string describe_round(const Account& account) const;
  static std::vector<int64_t> absentees(const Account& account);
  void pass_on_waits_of_batches();
  const std::set<int64_t>& trace_holders(const Account& account);
  std::optional<Warning> review_round(Account& account);
  std::optional<Warning> review_transfer(int rank);
  bool is_warning_due(Clock& clock) const;
  Clock new_clock(const Party* party = nullptr) const {
    return {
        Patience(party != nullptr && party->late_seconds > 0 ? party->late_seconds : limits_.late)};
  }

  int size_;
  Limits limits_;
  std::vector<Rank> ranks_;
  std::map<uint64_t, Account> accounts_;
  // During a review: the ranks at the far end of each wait, and the way to the one being traced.
  std::map<const Account*, std::set<int64_t>> holders_;
  std::vector<const Account*> trail_;
  bool is_held_by_batch_ = false;
};

}  // namespace ht

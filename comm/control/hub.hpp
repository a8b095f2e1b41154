// The centre of the control channel: a thread of rank 0, to which every rank is connected, rank 0
// included. It admits the ranks, listens for their hearts, keeps the ledger and tells all of the
// first failure.
#pragma once

#include <list>
#include <thread>

#include "comm/control/ledger.hpp"

namespace ht {

// Often enough that a few may be delayed.
inline double beat_interval(double heartbeat_limit) { return std::min(heartbeat_limit / 10, 1.0); }

class Hub {
 public:
  Hub(const Terms& terms, Socket to_rank_zero);
  // Waits for the job to end.
  ~Hub() { thread_.join(); }
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;

 private:
  enum class Presence { absent, present, left };
  struct Seat {
    Patience silence;
    Presence presence = Presence::absent;
    Connection connection;
    std::string host, settings;
    std::optional<std::vector<std::string>> offer;
  };

  void serve();
  void listen_for_a_tick();
  void accept_strangers();
  bool is_done_with(Connection& stranger);
  std::optional<Error> object_to(Reader& hello, int& rank) const;
  void seat(int rank, Connection connection, std::string_view host, std::string_view settings);
  void welcome_all();
  void hear(int rank);
  void handle(int rank, Reader& message);
  void complete_trade();
  void announce(const Ledger::Tally& tally);
  void review_set_up();
  void review();
  bool may_close();
  void tell_all(const Letter& letter);
  void hang_up();
  std::vector<int64_t> ranks_that_are(Presence presence) const;

  const Terms terms_;
  Socket listener_;  // until all have joined
  std::list<Connection> strangers_;
  std::vector<Seat> seats_;
  Ledger ledger_;
  Patience joining_, trading_, lingering_, until_review_, until_beat_;
  int farewell_warnings_ = 0;
  std::thread thread_;
};

}  // namespace ht

// How ranks that use their shards differently come to queue the same transfers. Every rank sees all
// the ballots of a vote, and draws the same conclusions from them.
//
// No vote can deadlock. A request is served at once, an offer waits only for lower ranks or for
// forward passes, and when all ranks wait, those at the earliest stage go on.
#pragma once

#include <map>

#include "comm/group.hpp"
#include "comm/shards/ballot.hpp"

namespace ht {

class Agenda {
 public:
  class Client {
   public:
    virtual uint64_t digest() const = 0;
    // These two queue a transfer for some ranks, after the stream's work so far.
    virtual void gather(int unit, Form form, const std::vector<int>& askers, Stream& stream) = 0;
    virtual void reduce(int unit, const std::vector<int>& contributors,
                        const std::vector<int64_t>& unused, Stream& stream) = 0;
    virtual void wait_for_transfers(Stream& stream) = 0;

   protected:
    ~Client() = default;
  };

  explicit Agenda(Group group) : group_(std::move(group)) {}

  const Group& group() const { return group_; }
  void admit(uint64_t key, Client& client);
  void dismiss(uint64_t key) noexcept;

  void declare(int64_t steps, int64_t microbatches);
  // Returns once the gather is queued.
  void request(const Motion& motion, Stream& stream);
  // It rides with the next vote, or `at_once` calls one.
  void offer(Motion motion, bool at_once, Stream& stream);
  // Returns once at most one offer of this rank is waiting.
  void make_room(Stream& stream);
  void settle(ht_stage stage, Stream& stream);

 private:
  using Vote = std::vector<Ballot>;  // by rank
  using UnitId = std::pair<uint64_t, int>;

  // True if ranks at that stage may go on.
  bool vote(Stage stage, const Motion* request, Stream& stream);
  void compare(const Vote& ballots) const;
  void require_same_microbatches(const Vote& ballots) const;
  void serve_requests(const Vote& ballots, Stream& stream);
  // Returns whether an offer was taken, by rank.
  std::vector<bool> take_offers(const Vote& ballots, Stream& stream);
  bool is_turn_of(int rank, const UnitId& unit, const Vote& ballots);
  Stage earliest_waiting(const Vote& ballots) const;
  std::string name(int rank) const;

  const Group group_;
  std::map<uint64_t, Client*> clients_;
  int64_t steps_ = 0, microbatches_ = 0;
  bool is_in_backward_ = false;
  std::vector<Motion> offers_;                 // this rank's, until they are taken
  std::map<UnitId, std::vector<bool>> taken_;  // in this backward pass, by rank
};

}  // namespace ht

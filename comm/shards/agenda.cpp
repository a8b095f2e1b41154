#include "comm/shards/agenda.hpp"

#include <algorithm>
#include <iterator>

#include "comm/job.hpp"

namespace ht {
namespace {

bool is_working(Stage stage) { return stage == Stage::forward || stage == Stage::backward; }

bool expects_gradients(const Ballot& ballot) {
  return ballot.stage != Stage::forward && ballot.stage != Stage::after_forward &&
         ballot.stage != Stage::after_all;
}

size_t count_offers(const Ballot& ballot) {
  return std::ranges::count_if(ballot.motions, &Motion::is_offer);
}

}  // namespace

void Agenda::admit(uint64_t key, Client& client) {
  if (!clients_.emplace(key, &client).second)
    refuse("key is ", key, ", which other shards of this agenda have; give each its own");
}

void Agenda::dismiss(uint64_t key) noexcept {
  clients_.erase(key);
  std::erase_if(offers_, [key](const Motion& offer) { return offer.key == key; });
}

void Agenda::declare(int64_t steps, int64_t microbatches) {
  require_range("steps", steps, 0, INT64_MAX);
  require_range("microbatches", microbatches, 0, INT64_MAX);
  steps_ = steps;
  microbatches_ = microbatches;
}

void Agenda::request(const Motion& motion, Stream& stream) {
  vote(is_in_backward_ ? Stage::backward : Stage::forward, &motion, stream);
}

void Agenda::offer(Motion motion, bool at_once, Stream& stream) {
  is_in_backward_ = true;
  offers_.push_back(std::move(motion));
  if (at_once) vote(Stage::backward, nullptr, stream);
}

void Agenda::make_room(Stream& stream) {
  while (offers_.size() > 1) vote(Stage::held, nullptr, stream);
}

void Agenda::settle(ht_stage given, Stream& stream) {
  require_range("stage", given, HT_AFTER_FORWARD, HT_AFTER_ALL);
  if (is_in_backward_ && given != HT_AFTER_BACKWARD)
    refuse("stage is ", given, ", but gradients were offered, so it must be HT_AFTER_BACKWARD");
  group_.check_usable(stream);
  const auto stage = static_cast<Stage>(static_cast<int>(Stage::after_forward) + given);
  for (bool may_go_on = false; !may_go_on;) may_go_on = vote(stage, nullptr, stream);
  is_in_backward_ = false;
  for (const auto& [key, client] : clients_) client->wait_for_transfers(stream);
}

bool Agenda::vote(Stage stage, const Motion* request, Stream& stream) try {
  Ballot own{stage, steps_, microbatches_, offers_};
  if (request != nullptr) own.motions.push_back(*request);
  Vote ballots;
  for (const std::vector<int64_t>& words : group_.job().vote(group_.party(), own.words()))
    ballots.push_back(Ballot::of(words));
  compare(ballots);
  serve_requests(ballots, stream);  // first, since computation waits for them
  const size_t size = ballots.size();
  const std::vector<bool> was_taken = std::ranges::all_of(ballots, expects_gradients)
                                          ? take_offers(ballots, stream)
                                          : std::vector<bool>(size);
  for (size_t rank = 0; rank < size; ++rank) {
    const Ballot& ballot = ballots[rank];
    const bool has_more = ballot.stage == Stage::held || count_offers(ballot) > 1;
    if (is_working(ballot.stage) || (was_taken[rank] && has_more)) return false;
  }
  const Stage earliest = earliest_waiting(ballots);
  if (earliest == Stage::after_backward) taken_.clear();
  return stage == earliest;
} catch (const Error& error) {
  // The others may have queued what this rank could not.
  if (error.status() == HT_RANK_MISMATCH) group_.job().fail_with(error);
  group_.job().abort(error.what());
  throw;
}

std::string Agenda::name(int rank) const { return concat("rank ", group_.job_rank(rank)); }

void Agenda::compare(const Vote& ballots) const {
  for (int rank = 0; rank < std::ssize(ballots); ++rank) {
    if (ballots[rank].steps != ballots[0].steps)
      fail(HT_RANK_MISMATCH, name(rank), " has taken ", ballots[rank].steps,
           " optimizer steps on sharded parameters, but ", name(0), " has taken ", ballots[0].steps,
           "; every rank must run a backward pass for each step, and skip the same steps; in "
           "Python, ht.microbatches lets a rank take part with no microbatch");
    for (const Motion& motion : ballots[rank].motions) {
      const auto client = clients_.find(motion.key);
      if (client == clients_.end() || client->second->digest() != motion.digest)
        fail(HT_RANK_MISMATCH, name(rank), " uses a sharded model that ", name(group_.rank()),
             client == clients_.end() ? " does not have" : " has with other parameters or options",
             "; shard, copy and delete the same models on all ranks, in one order");
    }
  }
}

void Agenda::require_same_microbatches(const Vote& ballots) const {
  for (int rank = 0; rank < std::ssize(ballots); ++rank)
    if (ballots[rank].microbatches != ballots[0].microbatches)
      fail(HT_RANK_MISMATCH, name(rank), " is in a step of ", ballots[rank].microbatches,
           " microbatches, but ", name(0), " is in one of ", ballots[0].microbatches,
           "; declare the same total on all ranks");
}

void Agenda::serve_requests(const Vote& ballots, Stream& stream) {
  std::map<std::pair<UnitId, Form>, std::vector<int>> askers;
  for (int rank = 0; rank < std::ssize(ballots); ++rank)
    for (const Motion& motion : ballots[rank].motions)
      if (!motion.is_offer()) askers[{{motion.key, motion.unit}, motion.form}].push_back(rank);
  for (const auto& [wish, ranks] : askers)
    clients_.at(wish.first.first)->gather(wish.first.second, wish.second, ranks, stream);
}

bool Agenda::is_turn_of(int rank, const UnitId& unit, const Vote& ballots) {
  if (microbatches_ == 0) return true;
  std::vector<bool>& taken = taken_[unit];
  taken.resize(ballots.size());
  if (taken[rank])
    fail(HT_RANK_MISMATCH, name(rank), " has gradients for unit ", unit.second,
         " twice in one backward pass, so their order would depend on the number of ranks; sum "
         "them first (in PyTorch, checkpoint with use_reentrant=False, or give each checkpointed "
         "block in units=)");
  const auto is_same = [&](const Motion& motion) {
    return motion.is_offer() && UnitId(motion.key, motion.unit) == unit;
  };
  for (int lower = 0; lower < rank; ++lower) {
    const Ballot& ballot = ballots[lower];
    const bool has_passed =
        ballot.stage >= Stage::after_backward && std::ranges::none_of(ballot.motions, is_same);
    if (!taken[lower] && !has_passed) return false;
  }
  return taken[rank] = true;
}

std::vector<bool> Agenda::take_offers(const Vote& ballots, Stream& stream) {
  require_same_microbatches(ballots);
  struct Reduction {
    std::vector<int> contributors;
    std::vector<int64_t> unused;  // by all of them
  };
  std::map<UnitId, Reduction> reductions;
  std::vector<bool> was_taken(ballots.size());
  for (int rank = 0; rank < std::ssize(ballots); ++rank) {
    for (size_t index = 0; index < count_offers(ballots[rank]); ++index) {
      const Motion& offer = ballots[rank].motions[index];
      const UnitId unit(offer.key, offer.unit);
      if (!is_turn_of(rank, unit, ballots)) continue;
      auto& [contributors, unused] =
          reductions.try_emplace(unit, Reduction{{}, offer.unused}).first->second;
      if (!contributors.empty() && contributors.back() == rank) continue;  // next time
      contributors.push_back(rank);
      std::erase_if(unused,
                    [&](int64_t each) { return !std::ranges::binary_search(offer.unused, each); });
      was_taken[rank] = true;
      if (rank != group_.rank()) continue;
      offers_.erase(std::ranges::find(
          offers_, unit, [](const Motion& each) { return UnitId(each.key, each.unit); }));
    }
  }
  for (const auto& [unit, reduction] : reductions)
    clients_.at(unit.first)->reduce(unit.second, reduction.contributors, reduction.unused, stream);
  return was_taken;
}

Stage Agenda::earliest_waiting(const Vote& ballots) const {
  const auto rank_at = [&](Stage stage) {
    return static_cast<int>(std::ranges::find(ballots, stage, &Ballot::stage) - ballots.begin());
  };
  const int size = group_.size();
  if (rank_at(Stage::after_forward) < size) return Stage::after_forward;
  const auto earliest = std::ranges::min_element(ballots, {}, &Ballot::stage);
  if (earliest->stage != Stage::after_all && rank_at(Stage::after_all) < size)
    fail(HT_RANK_MISMATCH, name(rank_at(earliest->stage)), " has run a backward pass or a step of ",
         "microbatches, but ", name(rank_at(Stage::after_all)),
         " waits in a barrier; every rank must take part, if only with no microbatch");
  return earliest->stage;
}

}  // namespace ht

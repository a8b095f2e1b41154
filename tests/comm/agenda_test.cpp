// Ranks that use their shards in different ways.
#include <algorithm>
#include <numeric>
#include <thread>

#include "tests/comm/shards.hpp"
#include "tests/support/compare.hpp"

namespace ht::test {
namespace {

using Route = std::vector<int>;  // the units that a microbatch uses, in order

// One rank's side of a step, in which unit u holds u + 1 everywhere.
class Step {
 public:
  Step(const Rank& rank, int units, ht_shard_strategy strategy)
      : rank_(rank),
        agenda_(make_agenda(rank)),
        shards_(rank, plain_units(units), {.strategy = strategy, .agenda = agenda_.get()}),
        sums_(units, Array({kUnitElements}).rounded(HT_FLOAT32)) {
    for (int unit = 0; unit < units; ++unit)
      check(ht_fill(static_cast<float>(unit + 1), shards_.local(unit), rank.stream));
  }

  void run_and_check(const std::vector<Route>& routes) {
    check(ht_agenda_declare(agenda_.get(), 0, std::ssize(routes)));
    std::vector<uint8_t> is_used(sums_.size()), used(sums_.size(), 2);
    for (int microbatch = 0; microbatch < std::ssize(routes); ++microbatch) {
      std::map<int, Array> gradients;
      for (const int unit : routes[microbatch]) {
        gradients[unit] = random_.normal({kUnitElements}, HT_FLOAT32);
        is_used[unit] = 1;
      }
      for (const auto& [unit, gradient] : gradients) {
        for (int64_t i = 0; i < kUnitElements; ++i) sums_[unit](i) += gradient(i);
        sums_[unit] = sums_[unit].rounded(HT_FLOAT32);
      }
      if (microbatch % rank_.size == rank_.index) run(routes[microbatch], gradients);
    }
    check(ht_agenda_settle(agenda_.get(), HT_AFTER_MICROBATCHES, rank_.stream));
    check(ht_shards_finish_gradients(shards_, used.data(), rank_.stream));
    for (int unit = 0; unit < std::ssize(sums_); ++unit) {
      const Owned owned = shards_.range(unit, rank_.index);
      expected_.emplace_back(shards_.local(unit, HT_SHARD_GRADIENT).snapshot(rank_.stream),
                             sums_[unit].sliced(0, owned.first, owned.count));
    }
    rank_.finish();
    EXPECT_EQ(used, is_used);
    for (const auto& [tensor, values] : expected_) EXPECT_TRUE(is_within(tensor.read(), values, 0));
  }

 private:
  void look_at(int unit) {
    check(ht_shards_acquire(shards_, unit, rank_.stream));
    expected_.emplace_back(shards_.whole(unit).snapshot(rank_.stream),
                           Array({kUnitElements}, unit + 1));
    check(ht_shards_release(shards_, unit, rank_.stream));
  }

  void run(const Route& route, const std::map<int, Array>& gradients) {
    for (const int unit : route) look_at(unit);
    check(ht_agenda_settle(agenda_.get(), HT_AFTER_FORWARD, rank_.stream));
    for (auto at = route.end(); at != route.begin();) {
      const int unit = *--at;
      look_at(unit);
      if (std::find(route.begin(), at, unit) != at) continue;  // its uses are summed first
      const Array& gradient = gradients.at(unit);
      check(ht_shards_begin_gradients(shards_, unit, rank_.stream));
      check(ht_copy(expected_.emplace_back(Tensor(gradient), gradient).first,
                    shards_.whole(unit, HT_SHARD_GRADIENT), rank_.stream));
      check(ht_shards_offer_gradients(shards_, unit, nullptr, rank_.stream));
    }
    check(ht_agenda_settle(agenda_.get(), HT_AFTER_BACKWARD, rank_.stream));
  }

  const Rank& rank_;
  std::vector<std::pair<Tensor, Array>> expected_;
  AgendaHandle agenda_;
  Shards shards_;
  std::vector<Array> sums_;
  Random random_{7};
};

TEST(Agenda, S2_ATiedUnitABranchOfRankZeroAndOneThatNeverRuns) {
  for (const ht_shard_strategy strategy : kStrategies)
    run_ranks({2}, [&](Rank& rank) {
      Step(rank, 4, strategy).run_and_check({{0, 1, 2, 0}, {0, 1, 0}, {0, 1, 2, 0}, {0, 1, 0}});
    });
}

TEST(Agenda, AnyRoutesAreAddedInMicrobatchOrder) {
  const int seeds = std::getenv("HALOTILE_TEST_BRIEF") != nullptr ? 3 : 36;
  for (int seed = 0; seed < seeds && !HasFailure(); ++seed) {
    Random random(seed);
    std::vector<Route> routes(random.between(1, 6));
    for (Route& route : routes) {
      route.resize(random.between(0, 6));
      for (int& unit : route) unit = random.between(0, 4);
    }
    run_ranks({1 + (seed / 3 + 2) % 4, static_cast<uint64_t>(seed)}, [&](Rank& rank) {
      SCOPED_TRACE(testing::PrintToString(routes));
      Step(rank, 5, kStrategies[seed % 3]).run_and_check(routes);
    });
  }
}

TEST(AgendaFaults, RanksThatHaveTakenOtherStepsAreNamed) {
  run_ranks({3}, [](Rank& rank) {
    const AgendaHandle agenda = make_agenda(rank);
    check(ht_agenda_declare(agenda.get(), rank.index == 2 ? 4 : 5, 0));
    EXPECT_TRUE(failed_with(HT_RANK_MISMATCH,
                            ht_agenda_settle(agenda.get(), HT_AFTER_ALL, rank.stream),
                            {"rank 2 has taken 4 optimizer steps", "rank 0 has taken 5"}));
  });
}

TEST(AgendaFaults, ShardsThatDifferAreNamed) {
  run_ranks({2}, [](Rank& rank) {
    const AgendaHandle agenda = make_agenda(rank);
    const Shards shards(rank, plain_units(1 + rank.index), {.agenda = agenda.get()});
    EXPECT_TRUE(failed_with(HT_RANK_MISMATCH, ht_shards_acquire(shards, 0, rank.stream),
                            {"uses a sharded model", "other parameters"}));
  });
}

TEST(AgendaFaults, ARankThatNeverComesToAVoteIsNamed) {
  run_ranks({.size = 2, .group = {.late_seconds = kShortSeconds}}, [](Rank& rank) {
    const AgendaHandle agenda = make_agenda(rank);
    const Shards shards(rank, plain_units(1), {.agenda = agenda.get()});
    if (rank.index == 0) {
      EXPECT_TRUE(failed_with(HT_TIMEOUT, ht_shards_acquire(shards, 0, rank.stream),
                              {"rank 1 of 2 is alive but late"}));
    }
    rank.meet();
  });
}

TEST(AgendaFaults, ARankThatWaitsInACollectiveInsteadIsNamed) {
  run_ranks({2}, [](Rank& rank) {
    const AgendaHandle agenda = make_agenda(rank);
    const Shards shards(rank, plain_units(1), {.agenda = agenda.get()});
    const ht_status status = rank.index == 0 ? ht_shards_acquire(shards, 0, rank.stream)
                                             : rank.outcome(ht_barrier(rank, rank.stream));
    EXPECT_TRUE(
        failed_with(HT_RANK_MISMATCH, status, {"wait for each other", "rank 1 called", "barrier"}));
  });
}

TEST(AgendaFaults, MisuseIsRefused) {
  const Rank rank({.size = 1});
  const AgendaHandle agenda = make_agenda(rank);
  const Shards with(rank, plain_units(1), {.agenda = agenda.get()}), without(rank, plain_units(1));
  EXPECT_THROW(Shards(rank, plain_units(1), {.agenda = agenda.get()}), std::exception);
  EXPECT_TRUE(refused(ht_agenda_declare(agenda.get(), 0, -1), {"microbatches is -1"}));
  EXPECT_TRUE(refused(ht_agenda_settle(agenda.get(), 4, rank.stream), {"stage is 4"}));
  EXPECT_TRUE(refused(ht_shards_reduce_gradients(with, 0, 1, rank.stream), {"have an agenda"}));
  EXPECT_TRUE(refused(ht_shards_offer_gradients(without, 0, nullptr, rank.stream), {"no agenda"}));
  EXPECT_TRUE(refused(ht_shards_offer_gradients(with, 0, nullptr, rank.stream), {"begin them"}));
  EXPECT_TRUE(refused(ht_shards_copy(without, 0, nullptr, 0, rank.stream), {"data has 0 bytes"}));
}

}  // namespace
}  // namespace ht::test

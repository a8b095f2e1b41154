// A rank that disagrees, dies, freezes, leaves or is late is an error on the others, naming it.
// Limits that a test does not shorten outlast the hang alarm, so they cannot be what ends it.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <mutex>
#include <thread>

#include "tests/comm/processes.hpp"
#include "tests/support/tensor.hpp"

namespace ht::test {
namespace {

using Phrases = std::initializer_list<std::string_view>;

// Checks the first failure, then that later calls return it too.
void expect_group_failure(const Rank& rank, ht_status first, ht_status expected, Phrases phrases) {
  EXPECT_TRUE(failed_with(expected, first, phrases));
  const Stream fresh = rank.another_stream();
  const Tensor tensor(HT_FLOAT32, {4});
  EXPECT_TRUE(failed_with(expected, ht_barrier(rank, fresh), phrases));
  EXPECT_TRUE(failed_with(expected, ht_broadcast(rank, tensor, 0, fresh), phrases));
  EXPECT_EQ(ht_stream_sync(fresh), HT_OK) << "a call that failed has queued work";
}

ht_status all_reduce(const Rank& rank, ht_dtype dtype = HT_FLOAT32, int64_t elements = 4096,
                     ht_reduction reduction = HT_REDUCE_SUM) {
  const Tensor tensor(dtype, {elements});
  return rank.outcome(ht_all_reduce(rank, tensor, reduction, rank.stream));
}

ht_status all_gather(const Rank& rank, const Shape& counts) {
  const Tensor part(HT_FLOAT32, {counts[rank.index]}), whole(HT_FLOAT32, {4096});
  return rank.outcome(ht_all_gather(rank, part, whole, counts.data(), rank.stream));
}

ht_status all_reduce_until_failure(const Rank& rank) {
  ht_status status = HT_OK;
  while (status == HT_OK) status = all_reduce(rank, HT_FLOAT32, 1 << 20);
  return status;
}

// Raises the signal while this rank's stream is in a run of all-reduces that overflow the rings.
ht_status raise_in_mid_call(const Rank& rank, int signal) {
  const Tensor tensor(HT_FLOAT32, {1 << 20});
  check(ht_all_reduce(rank, tensor, HT_REDUCE_SUM, rank.stream));
  const Event first(rank.stream);
  for (int i = 0; i < 200; ++i) check(ht_all_reduce(rank, tensor, HT_REDUCE_SUM, rank.stream));
  check(ht_event_sync(first));
  std::raise(signal);
  return ht_stream_sync(rank.stream);
}

// Each of 3 ranks is the odd one in turn, after a collective on which they agree.
void expect_mismatch(const std::function<ht_status(const Rank&, bool odd)>& call,
                     const std::string& odd_call, std::string_view usual_call) {
  const LeftoverCheck leftovers;
  for (int odd = 0; odd < 3; ++odd) {
    run_ranks({3}, [&](Rank& rank) {
      check(all_reduce(rank));
      rank.meet();
      const std::string culprit = "rank " + std::to_string(odd) + " called " + odd_call;
      expect_group_failure(rank, call(rank, rank.index == odd), HT_RANK_MISMATCH,
                           {"collective 2", culprit, usual_call});
    });
  }
}

TEST(Mismatch, M1_Count) {
  expect_mismatch(
      [](const Rank& rank, bool odd) { return all_reduce(rank, HT_FLOAT32, odd ? 4096 : 4094); },
      "all_reduce (sum) of 4096 fp32", "4094 fp32");
}

TEST(Mismatch, M1_EmptyAgainstFull) {
  expect_mismatch(
      [](const Rank& rank, bool odd) { return all_reduce(rank, HT_FLOAT32, odd ? 0 : 1 << 20); },
      "all_reduce (sum) of 0 fp32", "1048576 fp32");
}

TEST(Mismatch, M1_Dtype) {
  expect_mismatch(
      [](const Rank& rank, bool odd) { return all_reduce(rank, odd ? HT_FLOAT16 : HT_BFLOAT16); },
      "all_reduce (sum) of 4096 fp16", "4096 bf16");
}

TEST(Mismatch, M1_Op) {
  expect_mismatch(
      [](const Rank& rank, bool odd) {
        return odd ? all_gather(rank, {1366, 1365, 1365}) : all_reduce(rank);
      },
      "all_gather", "all_reduce");
}

TEST(Mismatch, M1_Reduction) {
  expect_mismatch(
      [](const Rank& rank, bool odd) {
        return all_reduce(rank, HT_FLOAT32, 4096, odd ? HT_REDUCE_MAX : HT_REDUCE_SUM);
      },
      "all_reduce (max)", "all_reduce (sum)");
}

TEST(Mismatch, M1_Root) {
  expect_mismatch(
      [](const Rank& rank, bool odd) {
        const Tensor tensor(HT_FLOAT32, {8});
        return rank.outcome(ht_broadcast(rank, tensor, odd ? 2 : 0, rank.stream));
      },
      "broadcast from rank 2", "broadcast from rank 0");
}

TEST(Mismatch, M1_Split) {
  expect_mismatch(
      [](const Rank& rank, bool odd) {
        return all_gather(rank, odd ? Shape{96, 2000, 2000} : Shape{2000, 2000, 96});
      },
      "all_gather of 4096 fp32", "other counts");
}

// Only the receiver can see this one, so the others may not hear of it until their next call.
TEST(Mismatch, M1_AllToAllPiece) {
  run_ranks({3}, [](Rank& rank) {
    const int64_t longer[] = {2, 3, 2};
    const Tensor x(HT_FLOAT32, {rank.index == 2 ? 7 : 6}), y(HT_FLOAT32, {6});
    ht_status status = rank.outcome(
        ht_all_to_all(rank, x, rank.index == 2 ? longer : nullptr, y, nullptr, rank.stream));
    if (rank.index != 1 && status == HT_OK) status = all_reduce(rank);
    expect_group_failure(rank, status, HT_RANK_MISMATCH,
                         {"rank 1 called all_to_all", "rank 2 sends it 12 bytes", "expects 8"});
  });
}

// One rank of 3 is at fault. Rank 0 differs from the rest in that it forms the group.
class FaultyRank : public testing::TestWithParam<int> {
 protected:
  ht_group_desc place(int index, ht_group_desc limits = {}) const {
    limits.rank = index;
    limits.size = 3;
    limits.name = name.c_str();
    return limits;
  }

  std::string blame(const char* fault) const {
    return "rank " + std::to_string(culprit) + " " + fault;
  }

  const int culprit = GetParam();
  const std::string name = unique_name();
  const LeftoverCheck leftovers;
};
INSTANTIATE_TEST_SUITE_P(Culprit, FaultyRank, testing::Values(0, 1),
                         testing::PrintToStringParamName());

TEST_P(FaultyRank, M2_KilledInMidCall) {
  Processes ranks(3, [&](int index) {
    const Rank rank(place(index));
    if (index == culprit) raise_in_mid_call(rank, SIGKILL);
    expect_group_failure(rank, all_reduce_until_failure(rank), HT_RANK_FAILED,
                         {blame("of 3 died")});
  });
  ranks.expect_killed(culprit);
}

TEST_P(FaultyRank, M2_ExitsWithoutLeaving) {
  Processes(3, [&](int index) {
    const Rank rank(place(index));
    // After one call, so that the others are past joining, where they would hear of it as well.
    const ht_status first = all_reduce(rank);
    if (index == culprit) _exit(first == HT_OK ? 0 : 1);
    expect_group_failure(rank, first == HT_OK ? all_reduce(rank) : first, HT_RANK_FAILED,
                         {blame("of 3 died")});
  });
}

TEST_P(FaultyRank, M2_NeverJoins) {
  Processes(3, [&](int index) {
    if (index == culprit) return;
    EXPECT_TRUE(failed_with(HT_TIMEOUT, try_to_join(place(index, {.join_seconds = kShortSeconds})),
                            {blame(culprit == 0 ? "did not open" : "of 3 did not join"), name}));
  });
}

TEST_P(FaultyRank, M2_Frozen) {
  Processes ranks(3, [&](int index) {
    const Rank rank(place(index, {.heartbeat_seconds = kShortSeconds}));
    const ht_status status =
        index == culprit ? raise_in_mid_call(rank, SIGSTOP) : all_reduce_until_failure(rank);
    expect_group_failure(rank, status, HT_RANK_FAILED, {blame("of 3 is frozen")});
  });
  ranks.expect_stopped(culprit);
  for (int index = 0; index < 3; ++index)
    if (index != culprit) ranks.expect_passed(index);
  // It must learn of its own fault, and not blame the others for leaving.
  ranks.send(culprit, SIGCONT);
}

TEST_P(FaultyRank, M2_LeavesEarly) {
  run_ranks({3}, [&](Rank& rank) {
    check(all_reduce(rank));
    rank.meet();
    if (rank.index == culprit) return;
    expect_group_failure(rank, all_reduce(rank), HT_RANK_FAILED,
                         {blame("of 3 left the group"), "collective 2"});
  });
}

TEST_P(FaultyRank, M2_Aborts) {
  run_ranks({3}, [&](Rank& rank) {
    if (rank.index != culprit) check(ht_barrier(rank, rank.stream));
    rank.meet();
    if (rank.index == culprit) {
      check(ht_group_abort(rank, "the disk is full"));
      check(ht_group_abort(rank, "a later reason"));
    }
    const ht_status status = rank.index == culprit ? all_reduce(rank) : ht_stream_sync(rank.stream);
    expect_group_failure(rank, status, HT_RANK_FAILED, {blame("of 3 gave up: the disk is full")});
  });
}

TEST_P(FaultyRank, M2_ItsStreamFails) {
  run_ranks({3}, [&](Rank& rank) {
    const Tensor table(HT_FLOAT32, {2, 4}), rows(HT_FLOAT32, {1, 4});
    const Tensor past_the_table(Array({1}, 2).rounded(HT_INT64));
    if (rank.index == culprit) {
      check(ht_embedding_forward(table, past_the_table, rows, rank.stream));
      EXPECT_EQ(all_reduce(rank), HT_INVALID_ARGUMENT) << "it keeps the cause for itself";
    }
    expect_group_failure(rank, all_reduce(rank), HT_RANK_FAILED,
                         {blame("of 3 gave up"), "its stream failed"});
    rank.meet();
  });
}

// The heartbeat limit is the shorter, so this also shows that a busy rank is not called frozen.
TEST(LateRank, M2_AliveButNotCalling) {
  const LeftoverCheck leftovers;
  const ht_group_desc limits{.heartbeat_seconds = kShortSeconds,
                             .late_seconds = 1.3 * kShortSeconds};
  run_ranks({.size = 3, .group = limits}, [](Rank& rank) {
    check(all_reduce(rank));
    if (rank.index == 1) rank.meet();
    expect_group_failure(rank, all_reduce(rank), HT_TIMEOUT,
                         {"collective 2, all_reduce", "rank 1 of 3 is alive but late",
                          "Rank 1 last finished collective 1"});
    if (rank.index != 1) rank.meet();
  });
}

// Keeps what a group's listener is told.
struct Told {
  std::mutex mutex;
  std::vector<std::string> warnings, failures;

  static void listen(ht_status status, const char* message, void* data) {
    auto& told = *static_cast<Told*>(data);
    const std::lock_guard lock(told.mutex);
    (status == HT_OK ? told.warnings : told.failures).emplace_back(message);
  }
};

bool mentions(const std::string& text, Phrases phrases) {
  return std::ranges::all_of(phrases, [&](auto phrase) { return text.find(phrase) != text.npos; });
}

void pause(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

TEST(LateRank, IsNamedInWarningsWithWhereItWas) {
  Told told;
  run_ranks({.size = 3,
             .group = {.warning_seconds = 0.3, .listener = Told::listen, .listener_data = &told}},
            [](Rank& rank) {
              check(ht_group_mark(rank, "step 7"));
              check(ht_barrier(rank, rank.stream));
              if (rank.index == 2) {
                rank.stream.sync();
                check(ht_group_mark(rank, "loading\ndata"));
                pause(kShortSeconds);
              }
              check(all_reduce(rank));
            });
  EXPECT_GE(std::ranges::count_if(told.warnings,
                                  [](const std::string& warning) {
                                    return mentions(
                                        warning,
                                        {"rank 2 of 3 is alive but late: ranks 0 and 1 have waited",
                                         "collective 2, all_reduce (sum) of 4096 fp32 at step 7",
                                         "last finished collective 1, barrier at step 7",
                                         "has since come to loading data"});
                                  }),
            4)
      << testing::PrintToString(told.warnings);
  EXPECT_TRUE(told.failures.empty());
}

// Rank 0 waits for rank 1, which waits for rank 2.
TEST(LateRank, ThatDeclaresLongWorkIsWaitedForUntilThatEnds) {
  Told told;
  const ht_group_desc limits{.heartbeat_seconds = kShortSeconds,
                             .warning_seconds = 0.4,
                             .late_seconds = 0.6 * kShortSeconds,
                             .listener = Told::listen,
                             .listener_data = &told};
  run_ranks({.size = 3, .group = limits}, [](Rank& rank) {
    if (rank.index == 2) {
      check(ht_group_busy(rank, "precomputing embeddings"));
      pause(1.8 * kShortSeconds);
      check(ht_group_busy(rank, nullptr));
    }
    if (rank.index != 0) check(all_reduce(Rank(subset(rank, {1, 2}))));
    if (rank.index != 2) check(all_reduce(Rank(subset(rank, {0, 1}))));
    if (rank.index == 2) rank.meet();
    expect_group_failure(rank, all_reduce(rank), HT_TIMEOUT, {"rank 2 of 3 is alive but late"});
    if (rank.index != 2) rank.meet();
  });
  EXPECT_TRUE(std::ranges::any_of(told.warnings, [](const std::string& warning) {
    return mentions(warning, {"rank 2 of 3 is busy (precomputing embeddings): rank 0 has waited",
                              "collective 1 of ranks 0 and 1"});
  })) << testing::PrintToString(told.warnings);
  EXPECT_EQ(told.failures.size(), 3U);
}

TEST(Deadlock, OfTwoSendsIsNamedAtOnce) {
  run_ranks({2}, [](Rank& rank) {
    const Tensor tensor(HT_FLOAT32, {4});
    expect_group_failure(rank, rank.outcome(send(rank, tensor, 1 - rank.index, rank.stream)),
                         HT_RANK_MISMATCH,
                         {"rank 0 called a transfer from rank 0 to rank 1 of 4 fp32",
                          "rank 1 called a transfer from rank 1 to rank 0"});
  });
}

TEST(Deadlock, RoundARingIsNamedAtOnce) {
  run_ranks({3}, [](Rank& rank) {
    const Tensor tensor(HT_FLOAT32, {4});
    expect_group_failure(rank, rank.outcome(send(rank, tensor, (rank.index + 1) % 3, rank.stream)),
                         HT_RANK_MISMATCH,
                         {"wait for each other", "from rank 0 to rank 1", "from rank 1 to rank 2",
                          "from rank 2 to rank 0"});
  });
}

TEST(Deadlock, OfGroupsInCrossedOrderIsNamedAtOnce) {
  run_ranks({3}, [](Rank& rank) {
    const ht_status status =
        rank.index == 0 ? all_reduce(Rank(subset(rank, {0, 1}))) : all_reduce(rank);
    expect_group_failure(rank, status, HT_RANK_MISMATCH,
                         {"wait for each other", "rank 0 called collective 1 of ranks 0 and 1"});
  });
}

TEST(Deadlock, OfTwoGroupsOfTheSameRanksMixesNoData) {
  run_ranks({2}, [](Rank& rank) {
    const ht_status status = rank.index == 0
                                 ? all_reduce(Rank(subset(rank, {0, 1}, {.name = "logs"})))
                                 : all_reduce(rank);
    expect_group_failure(rank, status, HT_RANK_MISMATCH,
                         {"rank 0 called collective 1 in the group 'logs'"});
  });
}

TEST(LateRank, AGroupHasALimitOfItsOwn) {
  run_ranks({2, 0, {.late_seconds = 0.2}}, [](Rank& rank) {
    const Rank patient(subset(rank, {0, 1}, {.name = "patient", .late_seconds = 1000}));
    if (rank.index == 1) std::this_thread::sleep_for(std::chrono::seconds(1));
    EXPECT_EQ(all_reduce(patient), HT_OK);
  });
}

TEST(Leaving, WhileRankZeroIsPausedIsNoDeath) {
  const std::string name = unique_name();
  Processes ranks(3, [&](int index) {
    const Rank rank({.rank = index, .size = 3, .name = name.c_str()});
    check(all_reduce(rank));
    if (index == 0) {
      std::raise(SIGSTOP);
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
      EXPECT_EQ(ht_group_check(rank), HT_OK);
      return;
    }
    // More reports than a socket holds.
    const Rank pair(subset(rank, {1, 2}));
    for (int call = 0; call < 5000; ++call) check(ht_barrier(pair, pair.stream));
  });
  ranks.expect_stopped(0);
  std::this_thread::sleep_for(std::chrono::seconds(2));
  ranks.send(0, SIGCONT);
}

TEST(History, ListsTheLastCallsAndHowTheyEnded) {
  run_ranks({2}, [](Rank& rank) {
    for (int i = 0; i < 70; ++i) check(ht_barrier(rank, rank.stream));
    check(ht_group_mark(rank, "train.py:12"));
    EXPECT_EQ(all_reduce(rank, HT_FLOAT32, 5 + rank.index), HT_RANK_MISMATCH);
    EXPECT_EQ(ht_group_check(rank), HT_RANK_MISMATCH);
    std::string text(10'000, 0);
    size_t bytes = 0;
    check(ht_group_history(rank, text.data(), text.size(), &bytes));
    text.resize(bytes);
    EXPECT_EQ(std::ranges::count(text, '\n'), 64);
    EXPECT_TRUE(text.starts_with("collective 8, barrier: done, called ")) << text;
    EXPECT_TRUE(mentions(text, {"collective 71, all_reduce (sum) of " +
                                std::to_string(5 + rank.index) + " fp32 at train.py:12: failed"}))
        << text;
  });
}

TEST(LateRank, AnotherThreadCanAbortTheWait) {
  run_ranks({2}, [](Rank& rank) {
    if (rank.index == 0) {
      check(ht_barrier(rank, rank.stream));
      const std::jthread other([&] { EXPECT_EQ(ht_group_abort(rank, "interrupted"), HT_OK); });
      expect_group_failure(rank, ht_stream_sync(rank.stream), HT_RANK_FAILED, {"interrupted"});
    }
    rank.meet();
  });
}

TEST(LateRank, DestroyReturnsWhenQueuedCollectivesFail) {
  run_ranks({2}, [](Rank& rank) {
    if (rank.index == 0)
      for (int i = 0; i < 3; ++i) check(ht_barrier(rank, rank.stream));
    rank.meet();
    rank.leave();
    if (rank.index == 1) return;
    EXPECT_TRUE(failed_with(HT_RANK_FAILED, ht_stream_sync(rank.stream), {"rank 1 of 2 left"}));
  });
}

TEST(LateRank, AJobSuspendedAsAWholeBlamesNobody) {
  const std::string name = unique_name();
  Processes ranks(2, [&](int index) {
    const Rank rank(
        {.rank = index, .size = 2, .name = name.c_str(), .heartbeat_seconds = kShortSeconds});
    std::raise(SIGSTOP);
    std::this_thread::sleep_for(std::chrono::milliseconds(200));  // for the watchdogs to look
    EXPECT_EQ(all_reduce(rank), HT_OK) << ht_last_error();
  });
  for (const int index : {0, 1}) ranks.expect_stopped(index);
  std::this_thread::sleep_for(std::chrono::duration<double>(1.2 * kShortSeconds));
  ranks.send(0, SIGCONT);
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  ranks.send(1, SIGCONT);
}

// Whichever claim comes second is turned away, and the group forms without it. The last rank waits
// for that, as a claim made after the group has formed would start a new one.
void expect_one_claim_fails(int claimed_rank, int claimed_size, ht_status expected,
                            Phrases phrases) {
  const LeftoverCheck leftovers;
  const std::string name = unique_name();
  std::atomic<int> failures = 0;
  run_threads(4, [&](int index) {
    if (index == 2) failures.wait(0);
    const ht_status status = try_to_join({.rank = index < 3 ? index : claimed_rank,
                                          .size = index < 3 ? 3 : claimed_size,
                                          .name = name.c_str()});
    if (status == HT_OK) return;
    EXPECT_TRUE(failed_with(expected, status, phrases));
    ++failures;
    failures.notify_all();
  });
  EXPECT_EQ(failures, 1);
}

TEST(Joining, M1_DuplicateRank) {
  expect_one_claim_fails(1, 3, HT_RANK_MISMATCH, {"rank 1 has already joined"});
}

TEST(Joining, M1_DuplicateRankZero) {
  expect_one_claim_fails(0, 3, HT_INVALID_ARGUMENT, {"another rank 0"});
}

TEST(Joining, M1_DifferentSize) {
  expect_one_claim_fails(3, 4, HT_RANK_MISMATCH, {"rank 3 has size = 4", "rank 0 has 3"});
}

TEST(Joining, M1_DifferentSettings) {
  const std::string name = unique_name();
  run_threads(3, [&](int index) {
    const ht_status status =
        try_to_join({.rank = index,
                     .size = 3,
                     .name = name.c_str(),
                     .settings = index == 2 ? "lr=1\nseed=4" : "lr=1\nseed=3"});
    EXPECT_TRUE(
        failed_with(HT_RANK_MISMATCH, status, {"rank 2 has 'seed=4', but rank 0 has 'seed=3'"}));
  });
}

TEST(Joining, M2_StuckWhileItSetsUp) {
  const std::string name = unique_name();
  const ht_allocator slow{
      nullptr,
      [](void*, ht_device, size_t) -> void* {
        std::this_thread::sleep_for(std::chrono::duration<double>(2 * kShortSeconds));
        return nullptr;
      },
      [](void*, ht_device, void*) {}};
  run_threads(2, [&](int index) {
    const ht_status status = try_to_join({.rank = index,
                                          .size = 2,
                                          .name = name.c_str(),
                                          .join_seconds = kShortSeconds,
                                          .allocator = index == 1 ? &slow : nullptr});
    EXPECT_TRUE(index == 1 ||
                failed_with(HT_TIMEOUT, status, {"rank 1 of 2 joined, but did not set up"}));
  });
}

TEST(Joining, M2_KilledWhileWaitingForAThird) {
  const std::string name = unique_name();
  Processes ranks(2, [&](int index) {
    const ht_group_desc desc{.rank = index, .size = 3, .name = name.c_str()};
    if (index == 0) {
      EXPECT_TRUE(failed_with(HT_RANK_FAILED, try_to_join(desc), {"rank 1 of 3 died", "to form"}));
      return;
    }
    // Once one of two claims is turned away, the other has the place, and soon a watchdog.
    run_threads(2, [&](int) {
      try_to_join(desc);
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      std::raise(SIGKILL);
    });
  });
  ranks.expect_killed(1);
}

TEST(Joining, M1_ARankThatWasTurnedAwayIsReportedMissing) {
  const std::string name = unique_name();
  run_threads(2, [&](int index) {
    const ht_status status = try_to_join(
        {.rank = index, .size = 2 + index, .name = name.c_str(), .join_seconds = kShortSeconds});
    EXPECT_TRUE(index == 0 ? failed_with(HT_TIMEOUT, status, {"rank 1 of 2 did not join"})
                           : failed_with(HT_RANK_MISMATCH, status, {"rank 1 has size = 3"}));
  });
}

}  // namespace
}  // namespace ht::test

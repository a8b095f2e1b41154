// Joining, leaving and refusals.
#include <cmath>

#include "tests/comm/counting_allocator.hpp"
#include "tests/comm/processes.hpp"
#include "tests/support/compare.hpp"
#include "tests/support/tensor.hpp"

namespace ht::test {
namespace {

Tensor filled(double value) { return Tensor(Array({6}, value).rounded(HT_FLOAT32)); }

// Every rank gives the value, so a rank from another group would show in the sum.
void expect_usable(const Rank& rank, double value = 1) {
  const Tensor tensor = filled(value);
  rank.stream.finish(ht_all_reduce(rank, tensor, HT_REDUCE_SUM, rank.stream));
  EXPECT_TRUE(is_all(tensor.read(), value * rank.size));
}

TEST(Group, DefaultsToOneRankWithNoName) { EXPECT_EQ(try_to_join({}), HT_OK); }

TEST(Group, JoinsProcesses) {
  const std::string name = unique_name();
  Processes(
      3, [&](int index) { expect_usable(Rank({.rank = index, .size = 3, .name = name.c_str()})); });
}

TEST(Group, TakesANameOfTheGreatestLength) {
  std::string name = unique_name();
  name.resize(64, 'x');
  run_ranks({.size = 2, .group = {.name = name.c_str()}}, [](Rank& rank) { expect_usable(rank); });
}

TEST(Group, ANameIsFreeAgainOnceAllHaveJoined) {
  const LeftoverCheck leftovers;
  const std::string name = unique_name();
  run_threads(3, [&](int index) {
    const ht_group_desc desc{.rank = index, .size = 3, .name = name.c_str()};
    const Rank kept(desc);
    for (int round = 1; round <= 10; ++round) expect_usable(Rank(desc), round);
    expect_usable(kept);
  });
}

TEST(Group, DifferentNamesKeepJobsApart) {
  const std::string names[] = {unique_name(), unique_name()};
  run_threads(4, [&](int index) {
    const int job = index % 2;
    expect_usable(Rank({.rank = index / 2, .size = 2, .name = names[job].c_str()}), 1 + job);
  });
}

TEST(Group, DestroyWaitsForQueuedCollectives) {
  // Shuffled work is held back, so it has not started when the rank leaves.
  run_ranks({3, 1}, [](Rank& rank) {
    const Tensor tensor = filled(1);
    for (int i = 0; i < 3; ++i) check(ht_all_reduce(rank, tensor, HT_REDUCE_SUM, rank.stream));
    rank.leave();
    EXPECT_TRUE(is_all(tensor.read(), 27));
    EXPECT_EQ(ht_stream_sync(rank.stream), HT_OK);
  });
}

TEST(Group, TakesItsMemoryFromTheAllocatorOnce) {
  const std::string name = unique_name();
  run_threads(2, [&](int index) {
    CountingAllocator allocator;
    const Rank rank({.rank = index, .size = 2, .name = name.c_str(), .allocator = allocator});
    EXPECT_GT(allocator.live_bytes(), 0);
    const int requests = allocator.requests();
    expect_usable(rank);
    EXPECT_EQ(allocator.requests(), requests);
  });
}

TEST(Group, ReportsAnAllocatorThatRefuses) {
  CountingAllocator allocator(0);
  const std::string name = unique_name();
  std::jthread other([&] {
    EXPECT_TRUE(failed_with(HT_RANK_FAILED,
                            try_to_join({.rank = 0, .size = 2, .name = name.c_str()}),
                            {"rank 1 of 2 gave up", "allocator"}));
  });
  EXPECT_TRUE(
      failed_with(HT_OUT_OF_MEMORY,
                  try_to_join({.rank = 1, .size = 2, .name = name.c_str(), .allocator = allocator}),
                  {"allocator"}));
}

TEST(Group, RefusesBadDescriptions) {
  const LeftoverCheck leftovers;
  const std::string long_name(65, 'x');
  const ht_allocator no_callbacks{};
  EXPECT_TRUE(refused(try_to_join({.size = -1}), {"size is -1"}));
  EXPECT_TRUE(refused(try_to_join({.size = HT_MAX_GROUP_SIZE + 1}), {"size is 1025", "1024"}));
  EXPECT_TRUE(refused(try_to_join({.rank = -1}), {"rank is -1"}));
  EXPECT_TRUE(refused(try_to_join({.rank = 2, .size = 2}), {"rank is 2"}));
  EXPECT_TRUE(refused(try_to_join({.size = 2}), {"name"}));
  EXPECT_TRUE(refused(try_to_join({.size = 2, .name = long_name.c_str()}), {"name is 65"}));
  EXPECT_TRUE(refused(try_to_join({.size = 2, .name = "a", .address = "b:1"}), {"one of the two"}));
  EXPECT_TRUE(refused(try_to_join({.size = 2, .address = "b:1"}), {"token is empty"}));
  for (const char* address : {"node", "node:", ":80", "node:0", "node:65536", "node:8x", "::1:80"})
    EXPECT_TRUE(refused(try_to_join({.size = 2, .address = address, .token = "t"}),
                        {address, "host:port"}));
  EXPECT_TRUE(
      refused(try_to_join({.settings = std::string(4097, 'x').c_str()}), {"settings is 4097"}));
  EXPECT_TRUE(refused(try_to_join({.buffer_bytes = 100}), {"buffer_bytes is 100", "4096"}));
  EXPECT_TRUE(refused(try_to_join({.join_seconds = -1}), {"join_seconds"}));
  EXPECT_TRUE(refused(try_to_join({.heartbeat_seconds = NAN}), {"heartbeat_seconds"}));
  EXPECT_TRUE(refused(try_to_join({.late_seconds = -1}), {"late_seconds"}));
  EXPECT_TRUE(refused(try_to_join({.allocator = &no_callbacks}), {"allocator"}));
}

TEST(Group, RefusesBadSubsets) {
  run_ranks({3}, [](Rank& rank) {
    const auto make = [&](std::vector<int32_t> ranks, const std::string& name = "",
                          double limit = 0) {
      ht_group* group = nullptr;
      const auto desc = sized(ht_group_subset_desc{0, static_cast<int32_t>(ranks.size()),
                                                   ranks.data(), name.c_str(), limit});
      return ht_group_subset(rank, &desc, &group);
    };
    EXPECT_TRUE(refused(make({rank.index}, std::string(65, 'x')), {"name is 65"}));
    EXPECT_TRUE(refused(make({rank.index}, "", -1), {"late_seconds is -1"}));
    EXPECT_TRUE(refused(make({}), {"count is 0"}));
    EXPECT_TRUE(refused(make({rank.index, 3}), {"ranks[1] is 3"}));
    EXPECT_TRUE(refused(make({rank.index, rank.index}), {"ranks[1]", "again"}));
    EXPECT_TRUE(refused(make({(rank.index + 1) % 3}), {"leaves out the caller"}));
  });
}

TEST(Group, RefusesNullPointers) {
  const Rank rank({.size = 1});
  const auto desc = sized(ht_group_desc{});
  ht_group* group = nullptr;
  EXPECT_TRUE(refused(ht_group_create(nullptr, &group), {"desc"}));
  EXPECT_TRUE(refused(ht_group_create(&desc, nullptr), {"group is null"}));
  EXPECT_TRUE(refused(ht_group_abort(nullptr, "why"), {"group is null"}));
  EXPECT_TRUE(refused(ht_group_abort(rank, nullptr), {"reason is null"}));
  EXPECT_TRUE(refused(ht_barrier(nullptr, rank.stream), {"group is null"}));
  EXPECT_TRUE(refused(ht_barrier(rank, nullptr), {"stream is null"}));
  EXPECT_TRUE(
      refused(ht_all_reduce(rank, nullptr, HT_REDUCE_SUM, rank.stream), {"tensor is null"}));
  EXPECT_EQ(ht_group_destroy(nullptr), HT_OK);
  expect_usable(rank);
}

// Only rank 0 of 2 makes the bad calls, so any that was queued would meet another on rank 1.
class RefusedCollective : public testing::Test {
 protected:
  void run(const std::function<void(ht_group*, ht_stream*)>& bad_calls) {
    run_ranks({2}, [&](Rank& rank) {
      if (rank.index == 0) bad_calls(rank, rank.stream);
      expect_usable(rank);
    });
    for (const Tensor& tensor : {whole, other, part, halves, integers})
      EXPECT_TRUE(tensor.is_untouched());
  }

  const Tensor whole{HT_FLOAT32, {6}}, other{HT_FLOAT32, {6}}, part{HT_FLOAT32, {3}};
  const Tensor halves{HT_FLOAT16, {3}}, integers{HT_INT64, {6}};
  const Tensor strided{HT_FLOAT32, {6}, Layout::gaps};
  static constexpr int64_t kTooFew[] = {3, 2}, kNegative[] = {-1, 7}, kUneven[] = {2, 4};
};

TEST_F(RefusedCollective, AllGather) {
  run([&](ht_group* group, ht_stream* stream) {
    const auto gather = [&](const Tensor& from, const Tensor& to, const int64_t* counts = nullptr) {
      return ht_all_gather(group, from, to, counts, stream);
    };
    EXPECT_TRUE(refused(gather(other, whole), {"part has 6", "is 3"}));
    EXPECT_TRUE(refused(gather(part, whole, kUneven), {"part has 3", "is 2"}));
    EXPECT_TRUE(refused(gather(part, whole, kTooFew), {"add up to 5", "6"}));
    EXPECT_TRUE(refused(gather(part, whole, kNegative), {"counts[0] is -1"}));
    EXPECT_TRUE(refused(gather(halves, whole), {"fp16", "fp32"}));
    EXPECT_TRUE(refused(gather(part, strided), {"whole", "dense"}));
    EXPECT_TRUE(refused(gather(whole.sliced(0, 3, 3), whole), {"part overlaps whole"}));
  });
}

TEST_F(RefusedCollective, Reductions) {
  run([&](ht_group* group, ht_stream* stream) {
    const auto scatter = [&](const Tensor& from, const Tensor& to, ht_reduction reduction) {
      return ht_reduce_scatter(group, from, to, nullptr, reduction, stream);
    };
    EXPECT_TRUE(refused(scatter(whole, part, 5), {"reduction is 5"}));
    EXPECT_TRUE(refused(scatter(whole, whole.sliced(0, 1, 3), HT_REDUCE_SUM), {"overlaps"}));
    EXPECT_TRUE(refused(scatter(integers, integers.sliced(0, 0, 3), HT_REDUCE_MEAN), {"int64"}));
    EXPECT_TRUE(refused(ht_all_reduce(group, whole, -1, stream), {"reduction is -1"}));
    EXPECT_TRUE(refused(ht_all_reduce(group, integers, HT_REDUCE_MEAN, stream), {"int64"}));
    EXPECT_TRUE(refused(ht_all_reduce(group, strided, HT_REDUCE_SUM, stream), {"dense"}));
  });
}

TEST_F(RefusedCollective, ManyTensors) {
  run([&](ht_group* group, ht_stream* stream) {
    const ht_split wrong[] = {{whole, part}, {other, halves}},
                   twice[] = {{whole, part}, {other, part}};
    const ht_tensor overlapping[] = {whole.view(), part.view(), whole.view()};
    EXPECT_TRUE(refused(ht_all_gather_many(group, wrong, 2, stream), {"in splits[1]", "fp16"}));
    EXPECT_TRUE(refused(ht_all_gather_many(group, nullptr, 1, stream), {"splits is null"}));
    EXPECT_TRUE(refused(ht_all_gather_many(group, wrong, -1, stream), {"count is -1"}));
    EXPECT_TRUE(
        refused(ht_reduce_scatter_many(group, twice, 2, HT_REDUCE_SUM, stream), {"overlap"}));
    EXPECT_TRUE(
        refused(ht_all_reduce_many(group, overlapping, 3, HT_REDUCE_SUM, stream), {"overlap"}));
  });
}

TEST_F(RefusedCollective, Messages) {
  run([&](ht_group* group, ht_stream* stream) {
    const ht_message both_ways[] = {{whole, 1, 0}, {whole, 1, 1}};
    EXPECT_TRUE(refused(send(group, whole, 0, stream), {"is 0, which is this one"}));
    EXPECT_TRUE(refused(receive(group, whole, 2, stream), {"the other rank is 2"}));
    EXPECT_TRUE(refused(ht_send_receive(group, both_ways, 2, stream), {"overlap"}));
  });
}

TEST_F(RefusedCollective, Broadcast) {
  run([&](ht_group* group, ht_stream* stream) {
    ht_tensor no_data = whole.view();
    no_data.data = nullptr;
    EXPECT_TRUE(refused(ht_broadcast(group, whole, 2, stream), {"root is 2"}));
    EXPECT_TRUE(refused(ht_broadcast(group, whole, -1, stream), {"root is -1"}));
    EXPECT_TRUE(refused(ht_broadcast(group, &no_data, 0, stream), {"data is null"}));
  });
}

TEST_F(RefusedCollective, AllToAll) {
  run([&](ht_group* group, ht_stream* stream) {
    const auto send = [&](const Tensor& x, const Tensor& y, const int64_t* counts = nullptr) {
      return ht_all_to_all(group, x, counts, y, nullptr, stream);
    };
    EXPECT_TRUE(refused(send(whole, whole), {"y overlaps x"}));
    EXPECT_TRUE(refused(send(whole, integers), {"int64", "fp32"}));
    EXPECT_TRUE(refused(send(whole, part), {"y has 3", "receive_counts"}));
    EXPECT_TRUE(refused(send(whole, other, kTooFew), {"send_counts add up to 5"}));
    EXPECT_TRUE(refused(send(whole, other, kUneven), {"sends itself 2", "expects 3"}));
  });
}

}  // namespace
}  // namespace ht::test

// What the collectives compute, and when.
#include <algorithm>
#include <cmath>
#include <thread>

#include "tests/comm/collective_cases.hpp"
#include "tests/support/compare.hpp"

namespace ht::test {
namespace {

constexpr ht_dtype kAllDtypes[] = {HT_FLOAT32, HT_BFLOAT16, HT_FLOAT16,
                                   HT_INT64,   HT_UINT8,    HT_BOOL};
constexpr int64_t kLengths[] = {0, 1, 3, 12, 1001};

Tensor floats(const std::vector<double>& values, ht_dtype dtype = HT_FLOAT32) {
  return Tensor(Array({std::ssize(values)}, values).rounded(dtype));
}

class Collectives : public testing::TestWithParam<int> {
 protected:
  // Even ones, a ragged one with an empty part, and one with everything on the last rank.
  std::vector<Counts> splits() const {
    std::vector<Counts> all{{70, 0, 5, 33}, Counts(size)};
    all[0].resize(size);
    all[1].back() = 19;
    for (const int64_t length : kLengths) all.push_back(even_counts(length, size));
    return all;
  }

  const int size = GetParam();
  CollectiveCases cases{size, 1};
};
INSTANTIATE_TEST_SUITE_P(Ranks, Collectives, testing::Range(1, 5),
                         testing::PrintToStringParamName());

TEST_P(Collectives, AllGather) {
  for (const ht_dtype dtype : kAllDtypes)
    for (const Counts& counts : splits())
      for (const bool in_place : {false, true}) cases.all_gather(dtype, counts, in_place);
  cases.run();
}

TEST_P(Collectives, ReduceScatter) {
  for (const ht_dtype dtype : kFloatDtypes)
    for (const Counts& counts : splits())
      for (const ht_reduction reduction : {HT_REDUCE_SUM, HT_REDUCE_MAX})
        for (const bool in_place : {false, true})
          cases.reduce_scatter(dtype, counts, reduction, in_place);
  cases.run();
}

TEST_P(Collectives, AllReduce) {
  for (const ht_dtype dtype : kFloatDtypes)
    for (const int64_t length : kLengths)
      for (const ht_reduction reduction : {HT_REDUCE_SUM, HT_REDUCE_MAX})
        cases.all_reduce(dtype, length, reduction);
  cases.run();
}

TEST_P(Collectives, OtherReductionsAndDtypes) {
  for (const ht_dtype dtype : kAllDtypes)
    for (ht_reduction reduction = HT_REDUCE_SUM; reduction <= HT_REDUCE_MEAN; ++reduction)
      if (reduction != HT_REDUCE_MEAN || unit_roundoff(dtype) > 0)
        cases.all_reduce(dtype, 37, reduction);
  cases.run();
}

// In a launched job, the longer ones straddle rounds.
TEST_P(Collectives, ManyTensorsInOneCall) {
  std::vector<Counts> all = splits();
  all.insert(all.begin() + 2, even_counts(21'001, size));
  const auto merged = [&](const std::function<void(ht_dtype, const Counts&, bool)>& add) {
    for (size_t i = 0; i < all.size(); ++i) add(kAllDtypes[i % 6], all[i], i % 3 == 0);
    cases.merge_latest(all.size());
  };
  merged([&](ht_dtype dtype, const Counts& counts, bool in_place) {
    cases.all_gather(dtype, counts, in_place);
  });
  merged([&](ht_dtype dtype, const Counts& counts, bool in_place) {
    cases.reduce_scatter(dtype, counts, HT_REDUCE_SUM, in_place);
  });
  merged([&](ht_dtype dtype, const Counts& counts, bool) {
    cases.all_reduce(dtype, 3 * counts[0], HT_REDUCE_SUM);
  });
  cases.run();
}

TEST_P(Collectives, ShiftRoundARing) {
  for (int distance = 1; distance < size; ++distance)
    for (const Counts& counts : splits()) cases.shift(HT_BFLOAT16, counts, distance);
  cases.barrier();
  cases.run();
}

TEST_P(Collectives, Broadcast) {
  for (const ht_dtype dtype : kAllDtypes)
    for (const int64_t length : kLengths)
      for (int root = 0; root < size; ++root) cases.broadcast(dtype, length, root);
  cases.run();
}

TEST_P(Collectives, AllToAll) {
  for (const ht_dtype dtype : kAllDtypes) {
    for (Counts counts : splits()) {
      std::vector<Counts> by_sender(size, counts);
      cases.all_to_all(dtype, by_sender);
      for (Counts& sent : by_sender) {
        std::rotate(counts.begin(), counts.end() - 1, counts.end());
        sent = counts;
      }
      cases.all_to_all(dtype, by_sender);
    }
  }
  cases.run();
}

TEST_P(Collectives, RandomSequencesOnSeveralStreams) {
  // Seed 0 runs the streams freely.
  for (uint64_t seed = 0; seed < 10 && !HasFailure(); ++seed) {
    CollectiveCases sequence(size, seed);
    for (int i = 0; i < 24; ++i) sequence.add_random(500);
    sequence.run(seed, 3);
  }
}

TEST_P(Collectives, MaxAndMinLetNanWinFromAnyRank) {
  run_ranks({size}, [](Rank& rank) {
    for (const ht_dtype dtype : kFloatDtypes) {
      // Element i is NaN on rank i % size alone, and infinite elsewhere. The last is on none.
      std::vector<double> values(101, INFINITY);
      for (size_t i = rank.index; i < values.size(); i += rank.size) values[i] = NAN;
      values.back() = -1 - rank.index;
      for (const ht_reduction reduction : {HT_REDUCE_MAX, HT_REDUCE_MIN}) {
        const Tensor tensor = floats(values, dtype);
        rank.stream.finish(ht_all_reduce(rank, tensor, reduction, rank.stream));
        const std::vector<double> result = tensor.read().values;
        EXPECT_EQ(std::ranges::count_if(result, [](double x) { return std::isnan(x); }), 100);
        EXPECT_EQ(result.back(), reduction == HT_REDUCE_MAX ? -1 : -rank.size);
      }
    }
  });
}

// A ring holds at most 512 KiB, and a reduction takes 256 KiB from each rank at a time.
TEST(LargeCollectives, PassThroughTheRingsAndInboxesInPieces) {
  constexpr int64_t kFloats = 300'001;
  CollectiveCases cases(3, 2);
  cases.all_reduce(HT_FLOAT32, 2 * kFloats, HT_REDUCE_SUM);
  cases.reduce_scatter(HT_FLOAT32, {5, kFloats, 131'072}, HT_REDUCE_SUM, true);
  cases.reduce_scatter(HT_BFLOAT16, {kFloats, 0, 7}, HT_REDUCE_MAX, false);
  cases.all_gather(HT_INT64, {kFloats / 2, 1, kFloats / 2}, true);
  cases.broadcast(HT_INT64, kFloats, 1);
  cases.all_to_all(HT_INT64, {{1, kFloats / 2, 0}, {kFloats / 2, 0, 3}, {0, 9, 2}});
  cases.run();
}

TEST(LargeCollectives, SixteenRanks) {
  CollectiveCases cases(16, 3);
  for (int i = 0; i < 18; ++i) cases.add_random(200);
  cases.broadcast(HT_FLOAT32, 40'000, 15);  // rings are 64 KiB with this many ranks
  cases.run();
}

TEST(LargeCollectives, SeventyRanks) {
  CollectiveCases cases(70, 4);
  cases.all_gather(HT_FLOAT32, even_counts(200, 70), false);
  cases.reduce_scatter(HT_BFLOAT16, even_counts(200, 70), HT_REDUCE_SUM, false);
  cases.run();
}

TEST(Sums, AreMadeInFp32InRankOrderAndRoundedOnce) {
  run_ranks({3}, [](Rank& rank) {
    // Each rank owns one element. Starting from any rank but 0 keeps the 1.
    const double ordered[] = {1, 0x1p24, -0x1p24};
    const Tensor fp32 = floats(std::vector<double>(3, ordered[rank.index]));
    rank.stream.finish(ht_all_reduce(rank, fp32, HT_REDUCE_SUM, rank.stream));
    EXPECT_TRUE(is_all(fp32.read(), 0));

    // 257 is not a bf16.
    const Tensor bf16 = floats({rank.index == 0 ? 256.0 : 1.0, -0.0}, HT_BFLOAT16);
    rank.stream.finish(ht_all_reduce(rank, bf16, HT_REDUCE_SUM, rank.stream));
    EXPECT_TRUE(has_same_bits(bf16.read(), Array({2}, {258, -0.0})));
  });
}

// Run by tests/ranks, in a job that allows it.
TEST(Inexact, SumsAreCloseButInAnotherOrder) {
  if (std::getenv("HALOTILE_TEST_INEXACT") == nullptr) GTEST_SKIP() << "only NCCL has such a mode";
  run_ranks({3}, [](Rank& rank) {
    Random random(1);
    Array own, in_order({3000});
    for (int peer = 0; peer < 3; ++peer) {
      const Array term = random.normal({3000}, HT_FLOAT32);
      in_order.add(term);
      in_order = in_order.rounded(HT_FLOAT32);
      if (peer == rank.index) own = term;
    }
    const Tensor whole(own), part(HT_FLOAT32, {1000});
    check(ht_reduce_scatter(rank, whole, part, nullptr, HT_REDUCE_MEAN, rank.stream));
    rank.stream.finish(ht_all_reduce(rank, whole, HT_REDUCE_SUM, rank.stream));
    EXPECT_TRUE(is_close(whole.read(), in_order));
    EXPECT_FALSE(has_same_bits(whole.read(), in_order));
    const Array mean = in_order.mapped([](double sum) { return sum / 3; });
    EXPECT_TRUE(is_close(part.read(), mean.sliced(0, int64_t{1000} * rank.index, 1000)));
  });
}

TEST(Sums, TakeTensorsOfAnyShapeAsFlat) {
  run_ranks({2}, [](Rank& rank) {
    const Tensor tensor(
        Array(rank.index == 0 ? Shape{2, 3} : Shape{3, 1, 2}, 2).rounded(HT_FLOAT32));
    rank.stream.finish(ht_all_reduce(rank, tensor, HT_REDUCE_SUM, rank.stream));
    EXPECT_TRUE(is_all(tensor.read(), 4));
  });
}

TEST(UnevenParts, M3_ReduceScatterThenAllGatherKeepsTheLength) {
  run_ranks({4}, [](Rank& rank) {
    for (const int64_t length : {10, 3, 1, 0}) {
      Array own({length}), expected({length});
      for (int64_t i = 0; i < length; ++i) {
        own(i) = (rank.index + 1.0) * static_cast<double>(i + 1);
        expected(i) = 10.0 * static_cast<double>(i + 1);
      }
      const Tensor whole = floats(own.values), result(HT_FLOAT32, {length});
      const Tensor part(HT_FLOAT32, {even_counts(length, 4)[rank.index]});
      check(ht_reduce_scatter(rank, whole, part, nullptr, HT_REDUCE_SUM, rank.stream));
      rank.stream.finish(ht_all_gather(rank, part, result, nullptr, rank.stream));
      EXPECT_TRUE(has_same_bits(result.read(), expected));
    }
  });
}

TEST(UnevenParts, M3_RanksWithNothingTakePartInAGather) {
  run_ranks({4}, [](Rank& rank) {
    const std::vector<double> parts[] = {{1, 2, 3}, {}, {4, 5}, {}};
    const int64_t counts[] = {3, 0, 2, 0};
    const Tensor part = floats(parts[rank.index]), whole(HT_FLOAT32, {5});
    ht_tensor view = part.view();
    if (counts[rank.index] == 0) view.data = nullptr;
    rank.stream.finish(ht_all_gather(rank, &view, whole, counts, rank.stream));
    EXPECT_TRUE(has_same_bits(whole.read(), Array({5}, {1, 2, 3, 4, 5})));
  });
}

TEST(Messages, InvolveOnlyTheirTwoRanks) {
  run_ranks({3}, [](Rank& rank) {
    const Tensor there = floats({1, 2, 3}), back(HT_FLOAT32, {3});
    if (rank.index == 0) return;
    if (rank.index == 1) check(send(rank, there, 2, rank.stream));
    check(receive(rank, back, 3 - rank.index, rank.stream));
    if (rank.index == 2) check(send(rank, back, 1, rank.stream));
    rank.stream.sync();
    EXPECT_TRUE(has_same_bits(back.read(), there.read()));
  });
}

// Rank 0 receives from both at once, but rank 1 can send only once rank 2 has got past that.
TEST(Batches, HoldTheirPeersOnlyOnGpusAndThenSaySo) {
  run_ranks({3}, [](Rank& rank) {
    const Tensor a(HT_FLOAT32, {4}), b(HT_FLOAT32, {4});
    const ht_message both[] = {{a, 1, 1}, {b, 2, 1}};
    if (rank.index == 0) check(ht_send_receive(rank, both, 2, rank.stream));
    if (rank.index == 1) check(receive(rank, a, 2, rank.stream));
    if (rank.index != 0) check(send(rank, a, 0, rank.stream));
    if (rank.index == 2) check(send(rank, a, 1, rank.stream));
    const ht_status status = ht_stream_sync(rank.stream);
    if (test_device.type == HT_DEVICE_CPU)
      EXPECT_EQ(status, HT_OK);
    else
      EXPECT_TRUE(failed_with(HT_RANK_MISMATCH, status, {"a batch of messages holds each"}));
  });
}

TEST(Subsets, MakeAMeshInAnyOrderOfRanks) {
  run_ranks({4}, [](Rank& rank) {
    const int row = rank.index / 2, column = rank.index % 2;
    const Rank across(subset(rank, {2 * row, 2 * row + 1})), up(subset(rank, {column + 2, column}));
    EXPECT_EQ(across.index, column);
    EXPECT_EQ(up.index, 1 - row);
    const Tensor sum = floats({std::pow(10, rank.index)}), sums(HT_FLOAT32, {2});
    // Each group has a stream of its own, but the calls keep their order.
    check(ht_all_reduce(across, sum, HT_REDUCE_SUM, across.stream));
    up.stream.finish(ht_all_gather(up, sum, sums, nullptr, up.stream));
    EXPECT_TRUE(has_same_bits(sums.read(), Array({2}, {1100, 11})));

    const Rank alone(subset(up, {up.index}));
    alone.stream.finish(ht_all_reduce(alone, sums, HT_REDUCE_MEAN, alone.stream));
    EXPECT_TRUE(has_same_bits(sums.read(), Array({2}, {1100, 11})));
  });
}

TEST(Subsets, AreAllToldApart) {
  run_ranks({4}, [](Rank& rank) {
    for (int members = 1; members < 16; ++members) {
      if ((members >> rank.index & 1) == 0) continue;
      std::vector<int32_t> ranks;
      for (int each = 0; each < 4; ++each)
        if ((members >> each & 1) != 0) ranks.push_back(each);
      const Rank some(subset(rank, ranks));
      const Tensor bits = floats(std::vector<double>(members, 1 << rank.index));
      some.stream.finish(ht_all_reduce(some, bits, HT_REDUCE_SUM, some.stream));
      EXPECT_TRUE(is_all(bits.read(), members));
    }
  });
}

TEST(Subsets, GoOnAfterRankZeroIsDone) {
  run_ranks({3}, [](Rank& rank) {
    if (rank.index == 0) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    const Rank rest(subset(rank, {1, 2}));
    const Tensor tensor = floats({1});
    rest.stream.finish(ht_all_reduce(rest, tensor, HT_REDUCE_SUM, rest.stream));
    EXPECT_TRUE(is_all(tensor.read(), 2));
  });
}

TEST(Order, CollectivesFollowTheirStreamAndEachOther) {
  run_shuffled(2, [](Rank& rank) {
    const Stream second = rank.another_stream();
    const Tensor tensor(HT_FLOAT32, {9}), result(HT_FLOAT32, {9});
    check(ht_fill(static_cast<float>(1 + rank.index), tensor, second));
    check(ht_all_reduce(rank, tensor, HT_REDUCE_SUM, second));
    check(ht_all_reduce(rank, tensor, HT_REDUCE_SUM, rank.stream));
    check(ht_copy(tensor, result, rank.stream));
    rank.finish();
    second.sync();
    EXPECT_TRUE(is_all(result.read(), 6));
  });
}

TEST(Order, ABarrierHoldsEveryStreamUntilTheLastRankComes) {
  run_ranks({3}, [](Rank& rank) {
    if (rank.index != 1) {
      check(ht_barrier(rank, rank.stream));
      const Event passed(rank.stream);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      EXPECT_FALSE(passed.done());
    }
    rank.meet();
    if (rank.index == 1) check(ht_barrier(rank, rank.stream));
    EXPECT_EQ(ht_stream_sync(rank.stream), HT_OK);
  });
}

}  // namespace
}  // namespace ht::test

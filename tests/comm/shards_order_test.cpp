// Each test needs one of the waits between the caller's streams and the shards' own.
// tests/mutation/delete_waits.py confirms that none of those waits can go unnoticed.
#include "tests/comm/shards.hpp"
#include "tests/support/compare.hpp"

namespace ht::test {
namespace {

Tensor unit_sized() { return {HT_FLOAT32, {kUnitElements}}; }

// The norm of one unit's gradient that is 1 everywhere.
constexpr double kNormOfOnes = 128;

double finish_with_norm(const Rank& rank, const Shards& shards) {
  const Tensor norm(HT_FLOAT32, {1});
  check(ht_shards_gradient_norm(shards, nullptr, norm, rank.stream));
  rank.finish();
  return norm.read()(0);
}

TEST(ShardOrder, AGatherFollowsThePrefetchingStreamAndPrecedesTheAcquiringOne) {
  for (const int size : {1, 2}) {
    run_shuffled(size, [](Rank& rank) {
      const Shards shards(rank, plain_units(1));
      const Stream writer = rank.another_stream();
      const Tensor seen = unit_sized();
      check(ht_fill(1, shards.local(0), writer));
      check(ht_shards_prefetch(shards, 0, writer));
      shards.copy_unit(0, seen, rank.stream);
      rank.finish();
      EXPECT_TRUE(is_all(seen.read(), 1));
    });
  }
}

TEST(ShardOrder, ValuesMayBeWrittenOnceAnUnusedPrefetchIsReleased) {
  run_shuffled(2, [](Rank& rank) {
    const Shards shards(rank, plain_units(1));
    const Tensor seen = unit_sized();
    if (rank.index == 0) {
      check(ht_shards_prefetch(shards, 0, rank.stream));
      check(ht_shards_release(shards, 0, rank.stream));
      check(ht_fill(1, shards.local(0), rank.stream));
    } else {
      shards.copy_unit(0, seen, rank.stream);
    }
    rank.finish();
    EXPECT_TRUE(rank.index == 0 || is_all(seen.read(), 0));
  });
}

TEST(ShardOrder, AValueBufferIsNotReusedWhileAnotherStreamReadsIt) {
  run_shuffled(2, [](Rank& rank) {
    const Shards shards(rank, plain_units(3));
    const Stream first_reader = rank.another_stream();
    const Tensor seen[] = {unit_sized(), unit_sized(), unit_sized()};
    for (int unit = 1; unit < 3; ++unit)
      check(ht_fill(static_cast<float>(unit), shards.local(unit), rank.stream));
    for (int unit = 0; unit < 3; ++unit)
      shards.copy_unit(unit, seen[unit], unit == 0 ? first_reader : rank.stream);
    rank.finish();
    first_reader.sync();
    for (int unit = 0; unit < 3; ++unit) EXPECT_TRUE(is_all(seen[unit].read(), unit));
  });
}

TEST(ShardOrder, AGradientBufferIsReducedAfterItIsFilledAndBeforeItIsReused) {
  run_shuffled(2, [](Rank& rank) {
    const Shards shards(rank, plain_units(1));
    for (const float value : {1.0F, 2.0F, 4.0F, 8.0F}) shards.add_gradient(0, value, 2);
    EXPECT_EQ(finish_with_norm(rank, shards), 30 * kNormOfOnes);
  });
}

TEST(ShardOrder, ZeroingFollowsTheReductionsUnderWay) {
  run_shuffled(2, [](Rank& rank) {
    const Shards shards(rank, plain_units(1));
    shards.add_gradient(0, 8, 2);
    check(ht_shards_zero_gradients(shards, rank.stream));
    shards.add_gradient(0, 1, 2);
    EXPECT_EQ(finish_with_norm(rank, shards), 2 * kNormOfOnes);
  });
}

TEST(ShardOrder, LentMemoryGoesBackAfterItsLastReader) {
  run_shuffled(2, [](Rank& rank) {
    struct Loan {
      Buffer memory{kUnitElements * sizeof(float), 0};
      ht_stream* stream;
    } loan{.stream = rank.stream};
    const ht_lender lender{
        &loan,
        [](void* own, int32_t, ht_shard_array, size_t) -> void* {
          return static_cast<Loan*>(own)->memory.data();
        },
        [](void* context, int32_t, ht_shard_array) {
          const Loan& own = *static_cast<Loan*>(context);
          check(ht_fill(1, Borrowed(own.memory.data(), HT_FLOAT32, kUnitElements), own.stream));
        }};
    const Shards shards(rank, plain_units(1),
                        {.strategy = HT_STRATEGY_GRADIENTS, .lender = &lender});
    const Stream reader = rank.another_stream();
    const Tensor seen = unit_sized();
    shards.copy_unit(0, seen, reader);
    check(ht_shards_expire(shards, rank.stream));
    rank.finish();
    reader.sync();
    EXPECT_TRUE(is_all(seen.read(), 0));
  });
}

TEST(ShardOrder, NormsOnTwoStreamsTakeTurns) {
  run_shuffled(2, [](Rank& rank) {
    const Shards shards(rank, plain_units(1));
    const Stream second = rank.another_stream();
    const Tensor first_norm(HT_FLOAT32, {1}), second_norm(HT_FLOAT32, {1});
    const void* const zeros[] = {nullptr};
    shards.add_gradient(0, 1, 1);
    check(ht_shards_gradient_norm(shards, nullptr, first_norm, rank.stream));
    check(ht_shards_norm(shards, zeros, second_norm, second));
    rank.finish();
    second.sync();
    EXPECT_EQ(first_norm.read()(0), kNormOfOnes);
    EXPECT_EQ(second_norm.read()(0), 0);
  });
}

TEST(ShardOrder, FinishingFollowsTheReductions) {
  run_shuffled(2, [](Rank& rank) {
    const Shards shards(rank, plain_units(1));
    shards.add_gradient(0, 1, 2);
    check(ht_shards_finish_gradients(shards, nullptr, rank.stream));
    const Tensor sum = shards.local(0, HT_SHARD_GRADIENT).snapshot(rank.stream);
    rank.finish();
    EXPECT_TRUE(is_all(sum.read(), 2));
  });
}

TEST(ShardOrder, SettlingOnAnotherStreamFollowsTheOffersAndTheGathers) {
  run_shuffled(2, [](Rank& rank) {
    const AgendaHandle agenda = make_agenda(rank);
    const Shards shards(rank, plain_units(1), {.agenda = agenda.get()});
    const Stream computing = rank.another_stream();
    const Tensor seen = unit_sized();
    if (rank.index == 0) shards.copy_unit(0, seen, computing);
    check(ht_agenda_settle(agenda.get(), HT_AFTER_FORWARD, rank.stream));
    check(ht_fill(1, shards.local(0), rank.stream));
    check(ht_shards_begin_gradients(shards, 0, computing));
    check(ht_fill(1, shards.whole(0, HT_SHARD_GRADIENT), computing));
    check(ht_shards_offer_gradients(shards, 0, nullptr, computing));
    check(ht_agenda_settle(agenda.get(), HT_AFTER_BACKWARD, rank.stream));
    const Tensor sum = shards.local(0, HT_SHARD_GRADIENT).snapshot(rank.stream);
    rank.finish();
    computing.sync();
    EXPECT_TRUE(rank.index != 0 || is_all(seen.read(), 0));
    EXPECT_TRUE(is_all(sum.read(), 2));
  });
}

TEST(ShardOrder, ALoneRanksFirstGradientsFollowEarlierReductionsAndPrecedeTheNorm) {
  run_shuffled(1, [](Rank& rank) {
    const Shards shards(rank, plain_units(1));
    const Stream computing = rank.another_stream();
    shards.add_gradient(0, 5, 1);
    check(ht_shards_overwrite_gradients(shards, 0, 1, computing));
    check(ht_fill(1, shards.whole(0, HT_SHARD_GRADIENT), computing));
    check(ht_shards_reduce_gradients(shards, 0, 1, computing));
    EXPECT_EQ(finish_with_norm(rank, shards), kNormOfOnes);
    computing.sync();
  });
}

TEST(ShardOrder, DestroyWaitsForTheTransfersAndTheNorm) {
  run_shuffled(2, [](Rank& rank) {
    const Tensor norm(HT_FLOAT32, {1});
    {
      const Shards shards(rank, plain_units(1));
      shards.add_gradient(0, 1, 2);
      rank.finish();
      check(ht_shards_prefetch(shards, 0, rank.stream));
      check(ht_shards_gradient_norm(shards, nullptr, norm, rank.stream));
    }
    EXPECT_TRUE(is_all(norm.read(), 2 * kNormOfOnes));
    rank.finish();
  });
}

}  // namespace
}  // namespace ht::test

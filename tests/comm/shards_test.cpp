// Who owns what, how much memory it takes, and misuse.
#include "tests/comm/shards.hpp"

#include <cmath>

#include "tests/comm/counting_allocator.hpp"
#include "tests/support/compare.hpp"

namespace ht::test {
namespace {

// Empty, tiny and long ones, of any dtype, with the members of a unit scattered through the list.
Parameters random_parameters(Random& random, int units) {
  Parameters parameters(random.between(units, 9));
  for (int index = 0; ht_parameter_desc & parameter : parameters) {
    const int64_t lengths[] = {0, 1, random.between(2, 99), 4096, random.between(4097, 13'000)};
    parameter = {lengths[random.between(0, 4)], random.float_dtype(), index++ % units,
                 random.between(0, 2) == 0};
  }
  return parameters;
}

void expect_ranges_tile(const Shards& shards, int parameter, int64_t elements, int ranks) {
  int64_t next = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const Owned owned = shards.range(parameter, rank);
    EXPECT_EQ(owned.first, next) << "parameter " << parameter;
    EXPECT_GE(owned.count, 0);
    next += owned.count;
  }
  EXPECT_EQ(next, elements) << "parameter " << parameter;
}

Array read(const Borrowed& array, const Stream& stream) {
  const Tensor copy = array.snapshot(stream);
  stream.sync();
  return copy.read();
}

// The allocator's memory starts as NaN, and has canaries.
TEST(Shards, AnyListIsTiledStartsAtZeroAndGathersAndReducesWhole) {
  for (int seed = 0; seed < 30 && !HasFailure(); ++seed) {
    Random random(seed);
    const int units = random.between(1, 3);
    const Parameters parameters = random_parameters(random, units);
    std::vector<Array> values;
    for (const ht_parameter_desc& parameter : parameters)
      values.push_back(random.normal({parameter.elements}, parameter.dtype));
    const std::vector<Tensor> tensors(values.begin(), values.end());

    run_ranks({1 + seed % 5}, [&](Rank& rank) {
      SCOPED_TRACE(testing::Message() << "list " << seed);
      CountingAllocator allocator;
      const Shards shards(rank, parameters, {.allocator = allocator});
      for (int index = 0; index < std::ssize(parameters); ++index) {
        expect_ranges_tile(shards, index, parameters[index].elements, rank.size);
        const int arrays = parameters[index].frozen ? 1 : HT_SHARD_STATE + 2;
        for (ht_shard_array array = 0; array < arrays; ++array)
          EXPECT_TRUE(is_all(read(shards.local(index, array), rank.stream), 0));
        shards.load(index, tensors[index]);
      }
      for (int index = 0; index < std::ssize(parameters); ++index) {
        const int unit = parameters[index].unit;
        check(ht_shards_acquire(shards, unit, rank.stream));
        EXPECT_TRUE(has_same_bits(read(shards.whole(index), rank.stream), values[index]));
        check(ht_shards_release(shards, unit, rank.stream));
        if (parameters[index].frozen) continue;
        // Only the last rank has a gradient, so the sum is exactly that.
        check(ht_shards_begin_gradients(shards, unit, rank.stream));
        if (rank.index == rank.size - 1)
          check(ht_copy(tensors[index], shards.whole(index, HT_SHARD_GRADIENT), rank.stream));
        check(ht_shards_reduce_gradients(shards, unit, rank.size, rank.stream));
      }
      const Tensor norm(HT_FLOAT32, {1});
      rank.stream.finish(ht_shards_gradient_norm(shards, nullptr, norm, rank.stream));
      double squares = 0;
      for (int index = 0; index < std::ssize(parameters); ++index) {
        if (parameters[index].frozen) continue;
        const Owned owned = shards.range(index, rank.index);
        EXPECT_TRUE(is_within(read(shards.local(index, HT_SHARD_GRADIENT), rank.stream),
                              values[index].sliced(0, owned.first, owned.count), 0));
        for (const double value : values[index].values) squares += value * value;
      }
      EXPECT_TRUE(is_close(norm.read(), Array({1}, std::sqrt(squares))));
    });
  }
}

// Two steps of two rounds, with no zeroing between them, in memory that starts as NaN.
TEST(Shards, AFirstReductionReplacesTheSumsAndLaterOnesAdd) {
  for (int job = 0; job < 9; ++job) {
    run_ranks({1 + job % 3}, [&](Rank& rank) {
      CountingAllocator allocator;
      const Shards shards(rank, {{5, HT_FLOAT32, 0}, {9001, HT_BFLOAT16, 0}, {7, HT_FLOAT32, 1, 1}},
                          {.strategy = kStrategies[job / 3], .allocator = allocator});
      const auto add = [&](int is_first, float value, int contributors) {
        for (const int unit : {1, 0}) {
          check(ht_shards_overwrite_gradients(shards, unit, is_first, rank.stream));
          for (int index = 0; unit == 0 && index < 2; ++index)
            check(ht_fill(value, shards.whole(index, HT_SHARD_GRADIENT), rank.stream));
          check(ht_shards_reduce_gradients(shards, unit, contributors, rank.stream));
        }
      };
      for (const float step : {1.F, 10.F}) {
        add(1, step, rank.size);
        add(0, 4 * step, 1);
        check(ht_shards_finish_gradients(shards, nullptr, rank.stream));
        for (int index = 0; index < 2; ++index)
          EXPECT_TRUE(is_all(read(shards.local(index, HT_SHARD_GRADIENT), rank.stream),
                             step * static_cast<float>(rank.size + 4)));
      }
      check(ht_shards_overwrite_gradients(shards, 0, 1, rank.stream));
      EXPECT_TRUE(
          refused(ht_shards_overwrite_gradients(shards, 0, 1, rank.stream), {"reduce them"}));
      const AgendaHandle agenda = make_agenda(rank);
      const Shards voting(rank, plain_units(1), {.agenda = agenda.get()});
      EXPECT_TRUE(refused(ht_shards_overwrite_gradients(voting, 0, 1, rank.stream), {"agenda"}));
    });
  }
}

TEST(Shards, AUnitLargerThanTheRingsAndInboxes) {
  run_ranks({2}, [](Rank& rank) {
    const Shards shards(rank, {{600'001, HT_FLOAT32}});
    const Tensor whole(HT_FLOAT32, {600'001}), norm(HT_FLOAT32, {1});
    check(ht_fill(3, shards.local(0), rank.stream));
    shards.copy_unit(0, whole, rank.stream);
    shards.add_gradient(0, static_cast<float>(1 + rank.index), 2);
    shards.add_gradient(0, 4, 1);
    rank.stream.finish(ht_shards_gradient_norm(shards, nullptr, norm, rank.stream));
    EXPECT_TRUE(is_all(whole.read(), 3));
    EXPECT_TRUE(is_all(read(shards.local(0, HT_SHARD_GRADIENT), rank.stream), 7));
  });
}

// Elements, dtype, unit, frozen, the dtype to compute in, and offloaded.
const Parameters kConvertedAndOffloaded = {{9001, HT_FLOAT32, 0, 0, HT_BFLOAT16},
                                           {33, HT_FLOAT32, 0},
                                           {4100, HT_FLOAT16, 0, 1, 0, 1},
                                           {8200, HT_FLOAT32, 1, 1, HT_FLOAT16, 1},
                                           {7, HT_BFLOAT16, 2, 1, HT_FLOAT32}};

TEST(ShardForms, UnitsAreGatheredInTheirComputeDtypeAndCopiedInTheirOwn) {
  const Parameters& parameters = kConvertedAndOffloaded;
  for (int seed = 0; seed < 9 && !HasFailure(); ++seed) {
    run_ranks({1 + seed % 3, static_cast<uint64_t>(seed)}, [&](Rank& rank) {
      const Shards shards(rank, parameters, {.strategy = kStrategies[seed / 3]});
      Random random(seed);
      std::vector<std::pair<Tensor, Array>> expected;
      for (int index = 0; index < std::ssize(parameters); ++index) {
        const Array values = random.normal({parameters[index].elements}, parameters[index].dtype);
        shards.load(index, expected.emplace_back(Tensor(values), values).first);
      }
      const Tensor memory(HT_UINT8, {1 << 16});
      for (int index = 0; index < std::ssize(parameters); ++index) {
        const ht_parameter_desc& desc = parameters[index];
        const Array values = expected[index].second;
        check(ht_shards_acquire(shards, desc.unit, rank.stream));
        const Borrowed whole = shards.whole(index);
        expected.emplace_back(whole.snapshot(rank.stream), values.rounded(whole.view().dtype));
        check(ht_shards_release(shards, desc.unit, rank.stream));

        auto place = sized(ht_parameter_place{});
        check(ht_shards_place(shards, index, &place));
        auto* start = static_cast<std::byte*>(memory.view().data);
        const size_t skipped = -reinterpret_cast<uintptr_t>(start) % 64;
        check(ht_shards_copy(shards, desc.unit, start + skipped, (1 << 16) - skipped, rank.stream));
        const Borrowed copied(start + skipped + place.copy, desc.dtype, desc.elements);
        expected.emplace_back(copied.snapshot(rank.stream), values);
      }
      rank.finish();
      for (const auto& [tensor, values] : expected)
        EXPECT_TRUE(has_same_bits(tensor.read(), values));
    });
  }
}

TEST(ShardForms, S4_AnAverageOfHalfWeightsKeepsItsSmallUpdates) {
  run_ranks({2}, [](Rank& rank) {
    const Shards shards(rank, {{8192, HT_BFLOAT16}}, {.states = 3});
    const Borrowed value = shards.local(0), gradient = shards.local(0, HT_SHARD_GRADIENT),
                   first = shards.local(0, HT_SHARD_STATE),
                   second = shards.local(0, HT_SHARD_STATE + 1),
                   average = shards.local(0, HT_SHARD_STATE + 2);
    check(ht_fill(2, value, rank.stream));
    check(ht_fill(1, average, rank.stream));
    const Tensor rate(Array({1}, 0.0).rounded(HT_FLOAT32)), step(Array({1}, 1.0).rounded(HT_INT64)),
        decay(Array({1}, 0.9999).rounded(HT_FLOAT32));
    const ht_adamw_tensors tensors{value.view(), gradient.view(), first.view(), second.view(),
                                   average.view()};
    const auto args = sized(ht_adamw_args{
        .count = 1, .tensors = &tensors, .rate = rate, .step = step, .average_decay = decay});
    for (int update = 0; update < 1000; ++update) check(ht_adamw_step(&args, rank.stream));
    EXPECT_EQ(shards.range(0, rank.index).count, 4096);
    EXPECT_TRUE(is_all(read(average, rank.stream), 1.0952, 2e-4));
  });
}

TEST(Shards, OneRanksNanMakesEveryRanksNormNan) {
  run_ranks({3}, [](Rank& rank) {
    const Shards shards(rank, {{5, HT_FLOAT32}});
    const Tensor norm(HT_FLOAT32, {1});
    shards.add_gradient(0, rank.index == 2 ? NAN : 1, 3);
    rank.stream.finish(ht_shards_gradient_norm(shards, nullptr, norm, rank.stream));
    EXPECT_TRUE(std::isnan(norm.read()(0)));
    EXPECT_FALSE(norm.is_untouched());
  });
}

TEST(ShardMemory, IsAShareOfTheModelAndTwoUnitsOfEachKind) {
  constexpr int kUnits = 12;
  constexpr int64_t kUnitBytes = kUnitElements * sizeof(float);
  run_ranks({4}, [](Rank& rank) {
    CountingAllocator allocator;
    const Shards shards(rank, plain_units(kUnits), {.allocator = allocator});
    const int64_t resident = allocator.live_bytes();
    // A quarter of each of four arrays.
    EXPECT_NEAR(resident, kUnits * kUnitBytes, kUnitBytes / 10.0);

    const void* address = shards.local(0).view().data;
    for (int pass = 0; pass < 3; ++pass) {
      for (int unit = 0; unit < kUnits; ++unit) {
        check(ht_shards_acquire(shards, unit, rank.stream));
        if (unit + 1 < kUnits) check(ht_shards_prefetch(shards, unit + 1, rank.stream));
        shards.add_gradient(unit, 1, rank.size);
        check(ht_shards_release(shards, unit, rank.stream));
      }
    }
    rank.finish();
    EXPECT_EQ(allocator.live_bytes() - resident, 4 * kUnitBytes);
    EXPECT_EQ(shards.local(0).view().data, address);
  });
}

TEST(ShardMemory, IsWhatMeasureForetells) {
  Parameters parameters = plain_units(6);
  parameters[1].compute_dtype = HT_BFLOAT16;
  parameters[2] = {3 * kUnitElements, HT_FLOAT16, 2, 1};
  for (const ht_shard_strategy strategy : kStrategies) {
    run_ranks({2}, [&](Rank& rank) {
      CountingAllocator allocator;
      const Shards shards(rank, parameters, {.strategy = strategy, .allocator = allocator});
      for (int turn = 0; turn < 12; ++turn) {
        check(ht_shards_acquire(shards, turn % 6, rank.stream));
        check(ht_shards_prefetch(shards, (turn + 1) % 6, rank.stream));
        if (turn % 6 != 2) shards.add_gradient(turn % 6, 1, rank.size);
        check(ht_shards_release(shards, turn % 6, rank.stream));
      }
      rank.finish();
      const auto desc = sized(ht_shards_desc{.parameter_count = 6,
                                             .parameters = parameters.data(),
                                             .states = 2,
                                             .strategy = strategy});
      auto needs = sized(ht_shards_needs{});
      check(ht_shards_measure(&desc, 2, &needs));
      EXPECT_NEAR(allocator.live_bytes(),
                  needs.values + needs.gradients + needs.states + needs.whole_values +
                      needs.whole_gradients + needs.scratch,
                  256);
    });
  }
}

TEST(ShardMemory, AFrozenParameterTakesOnlyItsValues) {
  const Rank rank({.size = 1});
  CountingAllocator allocator;
  const Shards shards(rank, {{kUnitElements, HT_BFLOAT16, 0, 1}}, {.allocator = allocator});
  rank.stream.finish(ht_shards_acquire(shards, 0, rank.stream));
  EXPECT_NEAR(allocator.live_bytes(), 2 * kUnitElements, 256);
}

TEST(ShardMemory, ARefusedBufferLeavesTheShardsUsable) {
  run_ranks({2}, [](Rank& rank) {
    CountingAllocator probe;
    { const Shards counted(rank, plain_units(1), {.allocator = probe}); }
    CountingAllocator allocator(probe.requests());
    const Shards shards(rank, plain_units(1), {.allocator = allocator});
    if (rank.index == 0) {
      EXPECT_EQ(ht_shards_acquire(shards, 0, rank.stream), HT_OUT_OF_MEMORY);
      EXPECT_EQ(ht_shards_begin_gradients(shards, 0, rank.stream), HT_OUT_OF_MEMORY);
    }
    allocator.grant_all();
    const Tensor whole(HT_FLOAT32, {kUnitElements});
    shards.copy_unit(0, whole, rank.stream);
    shards.add_gradient(0, 1, 2);
    rank.finish();
    EXPECT_TRUE(is_all(whole.read(), 0));
  });
}

ht_status try_to_create(const Parameters& parameters, ht_shards_desc desc = {}) {
  const Rank rank({.size = 1});
  desc = sized(desc);
  desc.parameters = parameters.data();
  if (desc.parameter_count == 0) desc.parameter_count = static_cast<int32_t>(parameters.size());
  ht_shards* shards = nullptr;
  const ht_status status = ht_shards_create(rank, &desc, rank.stream, &shards);
  EXPECT_EQ(shards != nullptr, status == HT_OK);
  check(ht_shards_destroy(shards));
  return status;
}

TEST(ShardMemory, RunningOutAtAnyPointOfCreationLeaksNothing) {
  CountingAllocator probe;
  check(try_to_create(plain_units(2), {.allocator = probe}));
  ASSERT_GT(probe.requests(), 1);
  for (int granted = 0; granted < probe.requests(); ++granted) {
    CountingAllocator allocator(granted);
    EXPECT_EQ(try_to_create(plain_units(2), {.allocator = allocator}), HT_OUT_OF_MEMORY);
  }
}

TEST(ShardMisuse, BadDescriptionsAreRefused) {
  constexpr ht_parameter_desc kGood{4, HT_FLOAT32};
  EXPECT_TRUE(refused(try_to_create({}), {"parameter_count is 0"}));
  EXPECT_TRUE(refused(try_to_create({}, {.parameter_count = 1}), {"parameters is null"}));
  EXPECT_TRUE(refused(try_to_create({kGood}, {.states = 9}), {"states is 9"}));
  EXPECT_TRUE(refused(try_to_create({kGood, {-1, HT_FLOAT32}}), {"parameters[1].elements is -1"}));
  EXPECT_TRUE(refused(try_to_create({{INT64_MAX, HT_FLOAT32}}), {"parameters[0].elements"}));
  EXPECT_TRUE(refused(try_to_create({{4, HT_INT64}}), {"parameters[0].dtype"}));
  EXPECT_TRUE(refused(try_to_create({{4, HT_FLOAT32, -1}}), {"parameters[0].unit is -1"}));
  EXPECT_TRUE(
      refused(try_to_create({{.elements = 4, .dtype = HT_FLOAT32, .reserved = 1}}), {"reserved"}));
  EXPECT_TRUE(refused(try_to_create({{4, HT_FLOAT32, 0, 0, HT_BOOL}}), {"compute_dtype"}));
  EXPECT_TRUE(refused(try_to_create({{4, HT_FLOAT32, 0, 0, 0, 1}}), {"offloaded but not frozen"}));
  EXPECT_TRUE(refused(try_to_create({kGood}, {.strategy = 3}), {"strategy is 3"}));
  EXPECT_TRUE(refused(try_to_create({kGood, kGood, {4, HT_FLOAT32, 2}}), {"unit 1 has no"}));
}

TEST(ShardMisuse, BadQueriesAreRefused) {
  const Rank rank({.size = 1});
  const Shards shards(rank, {{4, HT_FLOAT32}, {4, HT_BFLOAT16, 0, 1}});
  int64_t number = 0;
  void* data = nullptr;
  EXPECT_TRUE(refused(ht_shards_range(shards, 2, 0, &number, &number), {"parameter is 2"}));
  EXPECT_TRUE(refused(ht_shards_range(shards, 0, 1, &number, &number), {"rank is 1"}));
  EXPECT_TRUE(refused(ht_shards_range(shards, 0, 0, &number, nullptr), {"count is null"}));
  EXPECT_TRUE(refused(ht_shards_local(nullptr, 0, HT_SHARD_VALUE, &data), {"shards is null"}));
  EXPECT_TRUE(refused(ht_shards_local(shards, 0, HT_SHARD_VALUE, nullptr), {"data is null"}));
  EXPECT_TRUE(refused(ht_shards_local(shards, 0, HT_SHARD_STATE + 2, &data), {"array is 4"}));
  EXPECT_TRUE(refused(ht_shards_whole(shards, 0, HT_SHARD_STATE, &data), {"array is 2"}));
  for (const ht_shard_array array : {HT_SHARD_GRADIENT, HT_SHARD_STATE})
    EXPECT_TRUE(refused(ht_shards_local(shards, 1, array, &data), {"parameter 1 is frozen"}));
  EXPECT_EQ(data, nullptr);
}

TEST(ShardMisuse, CallsOutOfTurnAreRefusedAndQueueNothing) {
  run_ranks({2}, [](Rank& rank) {
    const Shards shards(rank, plain_units(1));
    const Stream& stream = rank.stream;
    const Tensor norm(HT_FLOAT32, {1}), half(HT_FLOAT16, {1}), pair(HT_FLOAT32, {2});
    void* data = nullptr;
    if (rank.index == 0) {
      EXPECT_TRUE(refused(ht_shards_acquire(shards, 1, stream), {"unit is 1"}));
      EXPECT_TRUE(refused(ht_shards_prefetch(shards, -1, stream), {"unit is -1"}));
      EXPECT_TRUE(refused(ht_shards_acquire(shards, 0, nullptr), {"stream is null"}));
      EXPECT_TRUE(refused(ht_shards_release(shards, 0, stream), {"cannot be released"}));
      EXPECT_TRUE(refused(ht_shards_reduce_gradients(shards, 0, 2, stream), {"begin them"}));
      EXPECT_TRUE(refused(ht_shards_whole(shards, 0, HT_SHARD_GRADIENT, &data), {"begin"}));
      EXPECT_TRUE(refused(ht_shards_gradient_norm(shards, half, norm, stream), {"scale is fp16"}));
      EXPECT_TRUE(refused(ht_shards_gradient_norm(shards, nullptr, pair, stream), {"norm is [2]"}));
    }
    check(ht_shards_prefetch(shards, 0, stream));
    check(ht_shards_begin_gradients(shards, 0, stream));
    if (rank.index == 0) {
      EXPECT_EQ(ht_shards_prefetch(shards, 0, stream), HT_OK) << "a repeat does nothing";
      EXPECT_TRUE(refused(ht_shards_whole(shards, 0, HT_SHARD_VALUE, &data), {"acquire"}));
      EXPECT_TRUE(refused(ht_shards_begin_gradients(shards, 0, stream), {"reduce them"}));
      for (const int contributors : {0, 3})
        EXPECT_TRUE(
            refused(ht_shards_reduce_gradients(shards, 0, contributors, stream), {"contributors"}));
    }
    check(ht_fill(1, shards.whole(0, HT_SHARD_GRADIENT), stream));
    check(ht_shards_reduce_gradients(shards, 0, 2, stream));
    stream.finish(ht_shards_gradient_norm(shards, nullptr, norm, stream));
    EXPECT_TRUE(is_all(norm.read(), 2 * std::sqrt(kUnitElements)));
  });
}

TEST(ShardMisuse, M1_RanksWithDifferentParametersFailAtTheirFirstCollective) {
  const Parameters usual{{100, HT_FLOAT16}, {100, HT_FLOAT32}};
  // Some take the same bytes as the usual list, so that sizes alone would not tell.
  const Parameters odd_lists[] = {{{101, HT_FLOAT16}, usual[1]},
                                  {{100, HT_BFLOAT16}, usual[1]},
                                  {{100, HT_FLOAT16, 0, 1}, usual[1]},
                                  {usual[0], {100, HT_FLOAT32, 1}},
                                  {usual[1], usual[0]},
                                  {usual[0]}};
  for (const Parameters& odd : odd_lists) {
    run_ranks({3}, [&](Rank& rank) {
      const Shards shards(rank, rank.index == 1 ? odd : usual);
      EXPECT_TRUE(failed_with(HT_RANK_MISMATCH,
                              rank.outcome(ht_shards_acquire(shards, 0, rank.stream)),
                              {"rank 1 called", "unit 0", "parameters"}));
    });
  }
}

TEST(ShardMisuse, M1_RanksAskForDifferentUnits) {
  run_ranks({2}, [](Rank& rank) {
    const Shards shards(rank, plain_units(2));
    EXPECT_TRUE(failed_with(HT_RANK_MISMATCH,
                            rank.outcome(ht_shards_acquire(shards, rank.index, rank.stream)),
                            {"rank 0 called the gather of unit 0", "gather of unit 1"}));
  });
}

TEST(ShardMisuse, M1_AFailedReductionStopsWhatFollowsTheNorm) {
  // Shuffled work is held back, so the calls are usually all queued before the failure.
  run_ranks({2, 1}, [](Rank& rank) {
    const Shards shards(rank, plain_units(1));
    const Tensor norm(HT_FLOAT32, {1}), after(HT_FLOAT32, {1});
    shards.add_gradient(0, 1, 1 + rank.index);
    ht_status status = ht_shards_gradient_norm(shards, nullptr, norm, rank.stream);
    if (status == HT_OK) status = ht_fill(1, after, rank.stream);
    rank.meet();
    EXPECT_TRUE(failed_with(HT_RANK_MISMATCH, rank.outcome(status), {"from 1", "from 2"}));
    EXPECT_TRUE(after.is_untouched());
    EXPECT_EQ(ht_shards_acquire(shards, 0, rank.stream), HT_RANK_MISMATCH);
  });
}

}  // namespace
}  // namespace ht::test

// Several ranks give one rank's result, and stop together.
#include "tests/comm/ranks.hpp"

#include <cmath>
#include <numeric>

#include "tests/support/backend.hpp"
#include "tests/support/random.hpp"
#include "tests/vae/models.hpp"

namespace ht::test {
namespace {

TEST(VaeRanks, EqualOneRankAtAnySizeLimitAndMesh) {
  for (int seed = 0; seed < (is_brief() ? 6 : 48); ++seed) {
    const int ranks = 2 + seed / 2 % 3;
    run_ranks({ranks}, [&](Rank& rank) {
      SCOPED_TRACE(seed);
      Random random(seed);
      const Latents size{random.between(1, is_brief() ? 1 : 5),
                         random.between(1, is_brief() ? 2 : 3), random.between(1, 12),
                         random.between(1, is_brief() ? 2 : 12)};
      Vae vae(kKinds[seed % 3], seed % 2 == 0, size, random.float_dtype(), random.coin());
      const Results wanted = vae.run(vae.plan({}, rank.stream), rank.stream);
      PeakAllocator allocator;
      const int32_t spatials[] = {0, ranks, ranks == 4 ? 2 : 1};
      ht_vae_plan_desc desc{.spill = random.coin() ? HT_SPILL_TO_FILE : HT_SPILL_NOWHERE,
                            .band_rows = random.between(0, 3),
                            .group = rank,
                            .spatial = spatials[random.between(0, 2)],
                            .allocator = allocator};
      if (random.coin()) desc.memory_bytes = vae.least_memory(desc, rank.stream);
      expect_alike(vae.run(vae.plan(desc, rank.stream), rank.stream, random.coin()), wanted);
      EXPECT_TRUE(desc.memory_bytes == 0 || allocator.peak <= desc.memory_bytes);
    });
  }
}

TEST(VaeRanks, ShareTheWorkAndTheMemory) {
  run_ranks({4}, [](Rank& rank) {
    const Vae vae(Kind::kl, false, {1, 1, 256, 64});
    const ht_vae_plan_info alone = describe(vae.plan({.band_rows = 8}, rank.stream));
    const ht_vae_plan_info shared =
        describe(vae.plan({.band_rows = 8, .group = rank}, rank.stream));
    EXPECT_EQ(shared.multiply_adds, alone.multiply_adds / 4);
    EXPECT_LT(shared.memory_bytes, alone.memory_bytes);
  });
}

TEST(VaeRanks, GiveTheResultToRankZeroAloneIfAsked) {
  run_ranks({3}, [](Rank& rank) {
    Vae vae(Kind::dc, false, {1, 1, 5, 2});
    const Results wanted = vae.run(vae.plan({}, rank.stream), rank.stream);
    const Vae::Plan plan = vae.plan({.group = rank, .only_rank_0 = 1}, rank.stream);
    ht_vae_args args = vae.args(plan);
    if (rank.index > 0) args.y = nullptr;
    check(ht_vae_forward(plan.get(), &args, rank.stream, nullptr));
    if (rank.index == 0) expect_alike(vae.results(), wanted);
  });
}

TEST(VaeRanks, StopTogetherAndCanGoOn) {
  run_ranks({3}, [](Rank& rank) {
    Vae vae(Kind::kl, false, {1, 1, 4, 2});
    const Vae::Plan plan = vae.plan({.group = rank}, rank.stream);
    const Results wanted = vae.run(plan, rank.stream);
    ht_vae_args args = vae.args(plan);
    const auto forward = [&] { return ht_vae_forward(plan.get(), &args, rank.stream, nullptr); };

    if (rank.index == 1)
      args.progress = [](double done, void*) -> int32_t { return done > 0 ? 1 : 0; };
    EXPECT_TRUE(failed_with(HT_CANCELLED, forward(), {"cancelled on rank 1"}));
    args.progress = nullptr;

    const Array latents = vae.x.read();
    Array changed = latents;
    changed.values.back() += rank.index == 2 ? 1 : 0;
    vae.x.write(changed);
    EXPECT_TRUE(
        failed_with(HT_RANK_MISMATCH, forward(), {"rank 0 and rank 2", "different latents"}));
    changed.values.back() = rank.index == 2 ? NAN : 0;
    vae.x.write(changed);
    EXPECT_TRUE(failed_with(HT_NOT_FINITE, forward(), {"latents hold NaN", "on rank 2"}));

    vae.x.write(latents);
    const Array bias = vae.weights.back().read();
    vae.weights.back().write(
        bias.mapped([&](double value) { return rank.index == 1 ? -value : value; }));
    EXPECT_TRUE(
        failed_with(HT_RANK_MISMATCH, forward(), {"rank 0 and rank 1", "different weights"}));

    vae.weights.back().write(bias);
    expect_alike(vae.run(plan, rank.stream), wanted);
  });
}

TEST(VaeMesh, IsValidForEveryRankCountAndWastesNoRank) {
  for (int ranks = 1; ranks <= 8; ++ranks) {
    run_ranks({ranks}, [&](Rank& rank) {
      for (const int samples : {1, 2, 3, 4, 6}) {
        const Vae vae(Kind::kl, false, {samples, 1, 64, 1});
        const int32_t spatial = describe(vae.plan({.group = rank}, rank.stream)).spatial;
        EXPECT_EQ(spatial, ranks / std::gcd(ranks, samples)) << samples << " samples";
      }
    });
  }
}

TEST(VaeFaults, RanksWithOtherSizesAreTold) {
  run_ranks({2}, [](Rank& rank) {
    Vae::Plan plan;
    const Vae vae(Kind::kl, false, {1, 1, 4 + rank.index, 2});
    EXPECT_TRUE(failed_with(HT_RANK_MISMATCH, vae.try_to_plan({.group = rank}, rank.stream, plan),
                            {"[1,4,4,2]", "[1,4,5,2]"}));
  });
}

TEST(VaeFaults, ARankWithoutMemoryFailsTheOthers) {
  run_ranks({2}, [](Rank& rank) {
    PeakAllocator allocator;
    Vae vae(Kind::kl, false, {1, 1, 4, 2});
    const Vae::Plan plan = vae.plan({.group = rank, .allocator = allocator}, rank.stream);
    allocator.refuses = rank.index == 1;
    const ht_vae_args args = vae.args(plan);
    rank.meet();
    const ht_status status = ht_vae_forward(plan.get(), &args, rank.stream, nullptr);
    EXPECT_TRUE(rank.index == 1
                    ? failed_with(HT_OUT_OF_MEMORY, status, {"allocator refused"})
                    : failed_with(HT_RANK_FAILED, status, {"rank 1", "allocator refused"}));
  });
}

}  // namespace
}  // namespace ht::test

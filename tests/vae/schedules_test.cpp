// One rank: no schedule changes a result, and none takes more than it says.
#include <utility>

#include "tests/support/backend.hpp"
#include "tests/support/random.hpp"
#include "tests/vae/models.hpp"

namespace ht::test {
namespace {

using VaeSchedules = BackendTest;
HT_ON_EACH_BACKEND_AND_HOPPER(VaeSchedules);
HT_GPU_SUITE(VaeOnAGpu);

void expect_exact_within(Vae& vae, ht_vae_plan_desc desc, ht_stream* stream, const Results& wanted,
                         bool keeps_tape = true) {
  PeakAllocator allocator;
  desc.allocator = allocator;
  const Vae::Plan plan = vae.plan(desc, stream);
  expect_alike(vae.run(plan, stream, keeps_tape), wanted);
  const ht_vae_plan_info info = describe(plan);
  const bool spills_beside = desc.spill == HT_SPILL_TO_HOST && test_device.type == HT_DEVICE_CPU;
  EXPECT_EQ(allocator.peak, info.memory_bytes + (spills_beside ? info.spill_bytes : 0));
  EXPECT_TRUE(desc.memory_bytes == 0 || info.memory_bytes <= desc.memory_bytes);
  EXPECT_TRUE(desc.spill != HT_SPILL_NOWHERE || info.spill_bytes == 0);
}

TEST_P(VaeSchedules, ChangeNoResultAtAnySizeOrLimit) {
  for (int seed = 0; seed < (is_brief() ? 6 : 36); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int32_t most = is_brief() ? 5 : 12;
    const Latents size{random.between(1, is_brief() ? 1 : 3), random.between(1, is_brief() ? 2 : 4),
                       random.between(1, most), random.between(1, most)};
    Vae vae(kKinds[seed % 3], seed % 2 == 0, size, random.float_dtype(), random.coin());
    const Vae::Plan whole = vae.plan({}, stream);
    ht_vae_plan_desc desc{.spill = random.between(0, 2),
                          .band_rows = random.between(0, 3),
                          .chunk_frames = random.between(0, 3)};
    const int64_t least = vae.least_memory(desc, stream);
    desc.memory_bytes = least + std::max<int64_t>(describe(whole).memory_bytes - least, 0) *
                                    random.between(0, 3) / 4;
    expect_exact_within(vae, desc, stream, vae.run(whole, stream), random.coin());
  }
}

TEST_P(VaeSchedules, SpillOrRecomputeWhenTheLimitIsTight) {
  Vae vae(Kind::kl, false, {1, 1, 12, is_brief() ? 2 : 12}, HT_BFLOAT16, true);
  const Vae::Plan whole = vae.plan({}, stream);
  const Results wanted = vae.run(whole, stream);
  for (const ht_spill spill : {HT_SPILL_NOWHERE, HT_SPILL_TO_HOST, HT_SPILL_TO_FILE}) {
    ht_vae_plan_desc desc{.spill = spill};
    desc.memory_bytes = vae.least_memory(desc, stream);
    const ht_vae_plan_info info = describe(vae.plan(desc, stream));
    EXPECT_LT(info.memory_bytes, describe(whole).memory_bytes);
    EXPECT_TRUE(spill == HT_SPILL_NOWHERE ? info.multiply_adds > describe(whole).multiply_adds
                                          : info.spill_bytes > 0);
    expect_exact_within(vae, desc, stream, wanted);
  }
}

TEST(VaeSpilling, SurvivesAnyOrderOfStreams) {
  Vae vae(Kind::kl, false, {1, 1, 24, 24}, HT_FLOAT32, true);
  const Stream plain({.threads = 1});
  const Vae::Plan whole = vae.plan({}, plain);
  const Results wanted = vae.run(whole, plain);
  const int64_t least = vae.least_memory({.spill = HT_SPILL_TO_HOST}, plain);
  for (uint64_t seed = 1; seed <= 8; ++seed) {
    const auto slack = (describe(whole).memory_bytes - least) * static_cast<int64_t>(seed / 2) / 8;
    const ht_vae_plan_desc desc{.memory_bytes = least + slack,
                                .spill = seed % 2 == 0 ? HT_SPILL_TO_HOST : HT_SPILL_TO_FILE};
    const Stream shuffled({.threads = 1, .shuffle_seed = seed});
    EXPECT_GT(describe(vae.plan(desc, shuffled)).spill_bytes, 0);
    expect_exact_within(vae, desc, shuffled, wanted);
  }
}

TEST(VaeSpilling, StaysWithinItsOwnLimit) {
  const Vae vae(Kind::kl, false, {1, 1, 64, 64});
  const Stream stream;
  ht_vae_plan_desc desc{.spill = HT_SPILL_TO_FILE};
  const int64_t least = desc.memory_bytes = vae.least_memory(desc, stream);
  desc.spill_bytes = describe(vae.plan(desc, stream)).spill_bytes / 100;
  Vae::Plan plan;
  EXPECT_TRUE(
      failed_with(HT_OUT_OF_MEMORY, vae.try_to_plan(desc, stream, plan), {"allow more spilling"}));
  desc.memory_bytes = vae.least_memory(desc, stream);
  EXPECT_GT(desc.memory_bytes, least);
  EXPECT_LE(describe(vae.plan(desc, stream)).spill_bytes, desc.spill_bytes);
}

TEST(VaeSpilling, UsesItsAllowanceBeforeItRecomputesMore) {
  const Vae vae(Kind::kl, false, {1, 1, 256, 64});
  const Stream stream({.threads = 1});
  ht_vae_plan_desc desc{.spill = HT_SPILL_TO_FILE};
  desc.memory_bytes = 2 * vae.least_memory(desc, stream);
  const ht_vae_plan_info free = describe(vae.plan(desc, stream));
  desc.spill_bytes = free.spill_bytes * 3 / 4;
  EXPECT_LT(describe(vae.plan(desc, stream)).multiply_adds, 1.2 * free.multiply_adds);
}

TEST(VaeVideo, TakesNoMoreMemoryAsItGrows) {
  const Stream stream;
  for (const bool encodes : {false, true}) {
    const auto memory_for = [&](int64_t frames) {
      return describe(Vae(Kind::wan, encodes, {1, frames, 16, 16}).plan({}, stream)).memory_bytes;
    };
    EXPECT_LE(memory_for(200), memory_for(10) * 101 / 100);
  }
}

TEST_P(VaeOnAGpu, MatchesTheCpu) {
  const Stream cpu;
  const Latents size{1, 2, 3, 2};
  for (const Kind kind : kKinds) {
    for (const bool encodes : {false, true}) {
      Vae ours(kind, encodes, size, HT_FLOAT32, true);
      const Results found = ours.run(ours.plan({.band_rows = 2}, stream), stream);
      const ht_device gpu = std::exchange(test_device, {HT_DEVICE_CPU, 0});
      Vae theirs(kind, encodes, size, HT_FLOAT32, true);
      for (const auto& [name, wanted] : theirs.run(theirs.plan({}, cpu), cpu))
        EXPECT_TRUE(is_close(found.at(name), wanted, 1e-4)) << name;
      test_device = gpu;
    }
  }
}

TEST_P(VaeOnAGpu, RefusesAPlanFromBeforeATuning) {
  Vae vae(Kind::kl, false, {});
  const Vae::Plan plan = vae.plan({}, stream);
  check(ht_stream_prefer(stream, nullptr, "sm80"));
  const ht_vae_args args = vae.args(plan);
  EXPECT_TRUE(refused(ht_vae_forward(plan.get(), &args, stream, nullptr), {"tuning", "new plan"}));
}

TEST_P(VaeOnAGpu, TakesAVideoThatStaysOnTheHost) {
  Vae vae(Kind::wan, false, {1, 2, 3, 2}, HT_BFLOAT16, true);
  const Vae::Plan plan = vae.plan({.band_rows = 2}, stream);
  const Results wanted = vae.run(plan, stream);
  for (const bool has_channels_last : {false, true}) {
    ht_vae_args args = vae.args(plan);
    const ht_device gpu = std::exchange(test_device, {HT_DEVICE_CPU, 0});
    const auto on_host = [&](Tensor& tensor, bool is_input) {
      const Shape& s = tensor.shape();
      const Shape last{s[1] * s[2] * s[3] * s[4], 1, s[1] * s[3] * s[4], s[1] * s[4], s[1]};
      const Tensor moved(HT_FLOAT32, s, has_channels_last ? last : dense_strides(s), 0);
      if (is_input) moved.write(tensor.read());
      return static_cast<const ht_tensor*>(tensor = moved);
    };
    args.x = on_host(vae.x, true);
    args.dy = on_host(vae.dy, true);
    args.y = on_host(vae.y, false);
    args.dx = on_host(vae.dx, false);
    test_device = gpu;
    check(ht_vae_forward(plan.get(), &args, stream, nullptr));
    check(ht_vae_backward(plan.get(), &args, nullptr, stream));
    expect_alike(vae.results(), wanted);
  }
}

}  // namespace
}  // namespace ht::test

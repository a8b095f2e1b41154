// What the VAE's calls refuse, and their progress.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "tests/vae/models.hpp"

namespace ht::test {
namespace {

class VaeArguments : public testing::Test {
 protected:
  ht_status forward(ht_vae_tape** tape = nullptr) {
    return ht_vae_forward(plan.get(), &args, stream, tape);
  }

  const Stream stream{{.threads = 2}};
  Vae vae{Kind::kl, false, {1, 1, 8, 8}, HT_FLOAT32, true};
  Vae::Plan plan = vae.plan({}, stream);
  ht_vae_args args = vae.args(plan);
};

TEST_F(VaeArguments, WrongTensorsAreNamedAndNothingIsWritten) {
  const Tensor small(HT_FLOAT32, {1, 3, 8, 8}), integers(HT_INT32, vae.x.shape());
  args.y = small;
  EXPECT_TRUE(refused(forward(), {"y is [1,3,8,8]", "needs [1,3,16,16]"}));
  args.y = vae.y;
  args.x = integers;
  EXPECT_TRUE(refused(forward(), {"x is int32"}));
  args.x = vae.x;
  std::vector<ht_tensor> weights(args.weights, args.weights + vae.weights.size());
  weights.back() = small.view();
  args.weights = weights.data();
  EXPECT_TRUE(refused(forward(), {"decoder.conv_out.bias is [1,3,8,8]", "needs [3]"}));
  EXPECT_TRUE(vae.y.is_untouched());
}

TEST_F(VaeArguments, AGradientMustBeDenseFp32) {
  std::vector<ht_tensor> gradients(args.gradients, args.gradients + vae.weights.size());
  args.gradients = gradients.data();
  const Tensor half(HT_BFLOAT16, {3}), spaced(HT_FLOAT32, {3}, {2}, 0);
  gradients.back() = half.view();
  EXPECT_TRUE(refused(ht_vae_backward(plan.get(), &args, nullptr, stream),
                      {"in gradients", "conv_out.bias is bf16"}));
  gradients.back() = spaced.view();
  EXPECT_TRUE(refused(ht_vae_backward(plan.get(), &args, nullptr, stream), {"has gaps"}));
}

TEST_F(VaeArguments, ATapeServesItsOwnPlanOnce) {
  ht_vae_tape* tape = nullptr;
  check(forward(&tape));
  EXPECT_TRUE(refused(ht_vae_backward(vae.plan({}, stream).get(), &args, tape, stream),
                      {"another plan's"}));
  check(ht_vae_backward(plan.get(), &args, tape, stream));
  EXPECT_TRUE(refused(ht_vae_backward(plan.get(), &args, tape, stream), {"served already"}));
  check(ht_vae_tape_destroy(tape));
}

TEST_F(VaeArguments, APlanNeedsItsKindOfStreamAndOutlivesItsModel) {
  EXPECT_TRUE(
      refused(ht_vae_forward(plan.get(), &args, Stream({.threads = 3}), nullptr), {"threads"}));
  vae.handle.reset();
  check(ht_vae_forward(plan.get(), &args, Stream({.threads = 2, .immediate = 1}), nullptr));
  EXPECT_FALSE(vae.y.is_untouched());
}

TEST_F(VaeArguments, SpillingNeedsAFileThatCanBeWritten) {
  ht_vae_plan_desc desc{.spill = HT_SPILL_TO_FILE};
  desc.memory_bytes = vae.least_memory(desc, stream);
  plan = vae.plan(desc, stream);
  for (const int file : {0, -1, open("/dev/null", O_RDONLY | O_CLOEXEC)}) {
    args.scratch_file = file;
    EXPECT_TRUE(refused(forward(), {"scratch_file is", "read and write"}));
  }
  close(args.scratch_file);
}

TEST_F(VaeArguments, ProgressRisesToOne) {
  std::vector<double> shares;
  args.progress_data = &shares;
  args.progress = [](double done, void* data) {
    static_cast<std::vector<double>*>(data)->push_back(done);
    return 0;
  };
  check(ht_vae_backward(plan.get(), &args, nullptr, stream));
  EXPECT_TRUE(std::ranges::is_sorted(shares));
  EXPECT_GE(shares.size(), 6U);
  EXPECT_DOUBLE_EQ(shares.back(), 1);
}

TEST_F(VaeArguments, WeightsAreFoundByOldNamesToo) {
  int32_t now = -1, before = -2;
  check(ht_vae_weight_find(vae.handle.get(), "decoder.mid_block.attentions.0.to_out.0.bias", &now));
  check(ht_vae_weight_find(vae.handle.get(), "decoder.mid_block.attentions.0.proj_attn.bias",
                           &before));
  EXPECT_EQ(now, before);
  EXPECT_TRUE(refused(ht_vae_weight_find(vae.handle.get(), "decoder.lora", &now),
                      {"no weight named decoder.lora"}));
}

TEST_F(VaeArguments, WrongWishesAreNamed) {
  EXPECT_TRUE(refused(vae.try_to_plan({.memory_bytes = -1}, stream, plan), {"memory_bytes is -1"}));
  EXPECT_TRUE(refused(vae.try_to_plan({.spill = 3}, stream, plan), {"spill is 3"}));
  EXPECT_TRUE(refused(vae.try_to_plan({.spatial = 2}, stream, plan), {"spatial is 2", "ranks, 1"}));
}

}  // namespace
}  // namespace ht::test

#include <regex>

#include "tests/kernels/conv_runner.hpp"
#include "tests/support/kernel_log.hpp"

namespace ht::test {
namespace {

constexpr ConvCase kWide{"wide", {2, 9, 7, 48}, {48, 3, 3}, {1, 1, 1, 1}};
constexpr const char* kWideForward =
    "conv_forward bf16 channels=48 filters=48 taps_h=3 taps_w=3 stride_h=1 stride_w=1 groups=1 "
    "width=7";

std::string saved(const Stream& stream) {
  size_t bytes = 0;
  check(ht_stream_save_tuning(stream, nullptr, 0, &bytes));
  std::string text(bytes, '?');
  check(ht_stream_save_tuning(stream, text.data(), bytes, &bytes));
  return text;
}

ht_status load(const Stream& stream, const std::string& text) {
  return ht_stream_load_tuning(stream, text.data(), text.size());
}

std::string replaced(const std::string& text, const char* pattern, const char* by) {
  return std::regex_replace(text, std::regex(pattern), by);
}

// With the checksum that its other lines call for.
std::string resealed(const std::string& text) {
  const std::string body = text.substr(0, text.rfind("checksum"));
  uint32_t hash = 0x811c9dc5;
  for (const unsigned char byte : body) hash = (hash ^ byte) * 0x1000193;
  return body + "checksum: " + std::to_string(hash) + "\n";
}

HT_BACKEND_SUITE(KernelReports);

TEST_P(KernelReports, NameEachCallsKernelAndWhy) {
  KernelLog log(stream);
  const Tensor x(Array({4}).rounded(HT_FLOAT32)), y(HT_FLOAT32, {4});
  stream.finish(ht_silu_forward(x, y, stream));
  const std::string only = backend().is_gpu() ? "sm80" : backend().name;
  EXPECT_EQ(log.entries.at(0).line, "halotile: silu_forward -> " + only + " (the only one)");
  log.entries.clear();
  run_conv(make_conv_inputs(kWide), stream);
  EXPECT_EQ(log.entries.at(0).kernel, backend().is_gpu() ? "sm80" : only + "-winograd");
  EXPECT_NE(log.entries[0].reason, "");
}

TEST(Tuning, IsRefusedOnTheCpu) {
  EXPECT_TRUE(refused(ht_stream_prefer(Stream(), nullptr, "sm80"), {"on the CPU"}));
}

HT_GPU_SUITE(GpuTuning);

TEST_P(GpuTuning, HopperTakesWhatPaysAndTheRestGoesToSm80) {
  const std::string wide =
      describe_gpu().compute_capability == 90 ? "sm90 sm90 sm90" : "sm80 sm80 sm80";
  KernelLog log(stream);
  run_conv(make_conv_inputs(kWide, HT_BFLOAT16), stream, Layout::misaligned);
  EXPECT_EQ(log.entries.at(0).problem, kWideForward);
  EXPECT_EQ(log.take_kernels(), wide);
  for (const ConvCase& c : {ConvCase{"rgb", {1, 5, 5, 3}, {48, 3, 3}},
                            {"pointwise", {1, 3, 3, 48}, {48, 1, 1}},
                            {"five", {1, 5, 5, 48}, {48, 5, 5}},
                            {"groups", {1, 3, 3, 96}, {96, 3, 3}, {}, {}, 2}}) {
    run_conv(make_conv_inputs(c, HT_BFLOAT16), stream);
    EXPECT_TRUE(log.entries.at(0).reason.starts_with("not sm90: ")) << c.name;
    EXPECT_EQ(log.take_kernels(), "sm80 sm80 sm80") << c.name;
  }
}

TEST_P(GpuTuning, ASavedChoiceHoldsOnAnotherStreamForEveryBatchAndHeight) {
  check(ht_stream_prefer(stream, kWideForward, "sm80"));
  const Stream other = backend().stream(1);
  check(load(other, saved(stream)));
  KernelLog log(other);
  run_conv(make_conv_inputs({"band", {1, 2, 7, 48}, {48, 3, 3}, {1, 1, 1, 1}}, HT_BFLOAT16), other);
  EXPECT_EQ(log.entries.at(0).kernel + " " + log.entries[0].reason, "sm80 tuned");
  EXPECT_NE(log.entries.at(1).reason, "tuned");
}

TEST_P(GpuTuning, OrdinaryVariantsOfTheTextLoadAlike) {
  check(ht_stream_prefer(stream, kWideForward, "sm90-2x8x16"));
  const std::string text = saved(stream);
  for (const std::string& variant : {"\xef\xbb\xbf" + text, replaced(text, "\n", "\r\n"),
                                     replaced(text, "\n", "\r"), replaced(text, "\n", " \t\n\n  "),
                                     text.substr(0, text.size() - 1), "# for node 3\n" + text}) {
    const Stream other = backend().stream(1);
    check(load(other, variant));
    EXPECT_EQ(saved(other), text);
  }
}

TEST_P(GpuTuning, DamagedOrForeignTextIsRefusedAndChangesNothing) {
  check(ht_stream_prefer(stream, kWideForward, "cudnn"));
  const std::string text = saved(stream);
  for (size_t at = 0; at + 1 < text.size(); ++at) {
    EXPECT_EQ(load(stream, text.substr(0, at)), HT_INVALID_ARGUMENT) << at;
    std::string flipped = text;
    flipped[at] ^= 1;
    EXPECT_EQ(load(stream, flipped), HT_INVALID_ARGUMENT) << at;
  }
  const auto with = [&](const char* pattern, const char* by) {
    return load(stream, resealed(replaced(text, pattern, by)));
  };
  EXPECT_TRUE(
      refused(load(stream, replaced(text, "width=7", "width=8")), {"damaged", "halotile tune"}));
  EXPECT_TRUE(refused(with("device: ", "device: Other "),
                      {"another device", "Other", describe_gpu().name}));
  EXPECT_TRUE(refused(with("CUDA \\d+", "CUDA 11"), {"another build", "CUDA 11"}));
  EXPECT_TRUE(refused(with("cudnn: .*", "cudnn: 8.9.7"), {"another cuDNN", "8.9.7"}));
  EXPECT_TRUE(refused(with("tuning 1", "tuning 2"), {"format 2", "upgrade"}));
  EXPECT_TRUE(refused(with("-> cudnn", "-> sm100"), {"sm100", "sm80, sm90"}));
  EXPECT_TRUE(refused(load(stream, text + std::string(HT_MAX_TUNING_BYTES, '\n')), {"limit"}));
  EXPECT_TRUE(refused(ht_stream_prefer(stream, "a\nb -> sm90", "sm80"), {"the problem is"}));
  EXPECT_EQ(saved(stream), text);
}

}  // namespace
}  // namespace ht::test

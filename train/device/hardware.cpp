#include "train/device/hardware.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "train/base/console.hpp"
#include "train/device/check.hpp"

namespace train {
namespace {

constexpr ht_device kFirstGpu{HT_DEVICE_CUDA, 0};

ht_stream_desc settled(ht_stream_desc desc, const TuningFile& tuning = {}) {
  ht_stream* stream = nullptr;
  check(ht_stream_create(&desc, &stream));
  const std::unique_ptr<ht_stream, decltype(&ht_stream_destroy)> owned(stream, ht_stream_destroy);
  tuning.load_into(stream);
  check(ht_stream_describe(stream, &desc));
  return desc;
}

struct Probe {
  bool usable;
  std::string text;  // the GPU's description, or why it cannot be used
};

Probe probe_gpu(const TuningFile& tuning) {
  try {
    settled(Hardware{.device = kFirstGpu}.stream_desc(), tuning);
    return {true, describe_gpu(kFirstGpu.index)};
  } catch (const Error&) {
    return {false, last_reason()};
  }
}

// CUDA does not work in the forked child of a process that has used it.
Probe probe_gpu_in_child(const TuningFile& tuning = {}) {
  std::signal(SIGCHLD, SIG_DFL);
  int ends[2];
  const pid_t child = pipe(ends) == 0 ? fork() : -1;
  if (child < 0) fail("could not start a process to look for a GPU: ", std::strerror(errno));
  if (child == 0) {
    const auto [usable, text] = probe_gpu(tuning);
    _exit(write(ends[1], text.data(), text.size()) > 0 && usable ? 0 : 1);
  }
  close(ends[1]);
  std::string text;
  for (char letter = 0; read(ends[0], &letter, 1) == 1;) text += letter;
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  return {status == 0, text.empty() ? "the process that looked for a GPU crashed" : text};
}

std::string counted(int count, const char* noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace

void TuningFile::load_into(ht_stream* stream) const {
  if (!path.empty()) check(ht_tuning_load(stream, text.data(), text.size()));
}

ht_stream_desc Hardware::stream_desc() const {
  auto desc =
      sized(ht_stream_desc{.device = device, .threads = threads, .isa = isa, .tf32 = tf32 ? 1 : 0});
  if (!is_gpu() && threads == 0) desc.threads = std::max(1, settled(desc).threads / ranks);
  return desc;
}

std::string describe_cpu(const Hardware& hardware) {
  constexpr const char* kIsaNames[] = {"", "portable code", "AVX2", "AVX-512"};
  const ht_stream_desc desc = settled(hardware.stream_desc());
  return concat(counted(desc.threads, "thread"), " on the CPU (", kIsaNames[desc.isa], ")");
}

std::string describe_gpu(int index) {
  auto info = sized(ht_gpu_info{});
  check(ht_gpu_describe(index, &info));
  return concat("cuda:", index, " (", info.name, ", ", info.memory_bytes >> 20, " MiB, ",
                info.cublaslt_version == 0 ? "without" : "with", " cuBLASLt)");
}

HardwareChoice choose_hardware(const std::string& device, const Hardware& wanted) {
  if (device == "cuda" && wanted.ranks > 1)
    fail("ranks is ", wanted.ranks,
         ", but device cuda takes only 1; set ranks to 1, or device to cpu");
  if (device != "cpu") {
    const auto [usable, text] = probe_gpu_in_child();
    if (usable) {
      if (wanted.ranks > 1)
        say("device auto picks the GPU, which takes 1 rank in place of ", wanted.ranks);
      if (!wanted.tuning.path.empty())
        if (const Probe tuned = probe_gpu_in_child(wanted.tuning); !tuned.usable)
          fail("cannot use ", wanted.tuning.path, ": ", tuned.text);
      return {{.device = kFirstGpu,
               .tf32 = wanted.tf32,
               .vendor_gemm = wanted.vendor_gemm,
               .tuning = wanted.tuning},
              text};
    }
    if (device == "cuda") fail("device is cuda, but ", text);
    say("device auto picks the CPU, since ", text);
  }
  if (!wanted.tuning.path.empty())
    say("the CPU takes no tuning, so ", wanted.tuning.path, " is not used");
  if (wanted.tf32) say("the CPU has no tf32, so it computes in fp32");
  return {wanted, concat(counted(wanted.ranks, "rank"), " x ", describe_cpu(wanted))};
}

}  // namespace train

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
  int gpus;          // 0 if none can be used
  std::string text;  // the first GPU's description, or why it cannot be used
};

Probe probe_gpu(const TuningFile& tuning) {
  try {
    settled(Hardware{.device = kFirstGpu}.stream_desc(), tuning);
    int32_t gpus = 0;
    check(ht_gpu_count(&gpus));
    return {gpus, describe_gpu(kFirstGpu.index)};
  } catch (const Error&) {
    return {0, last_reason()};
  }
}

// CUDA does not work in the forked child of a process that has used it.
Probe probe_gpu_in_child(const TuningFile& tuning = {}) {
  std::signal(SIGCHLD, SIG_DFL);
  int ends[2];
  const pid_t child = pipe(ends) == 0 ? fork() : -1;
  if (child < 0) fail("could not start a process to look for a GPU: ", std::strerror(errno));
  if (child == 0) {
    const auto [gpus, text] = probe_gpu(tuning);
    _exit(write(ends[1], text.data(), text.size()) > 0 ? std::min(gpus, 255) : 0);
  }
  close(ends[1]);
  std::string text;
  for (char letter = 0; read(ends[0], &letter, 1) == 1;) text += letter;
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  if (text.empty() || !WIFEXITED(status)) return {0, "the process that looked for a GPU crashed"};
  return {WEXITSTATUS(status), text};
}

std::string counted(int count, const char* noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

HardwareChoice on_gpus(Hardware hardware, int gpus, bool may_share, const std::string& first) {
  hardware.device = kFirstGpu;
  hardware.gpus = gpus;
  if (hardware.ranks > gpus && !may_share && !hardware.is_launched()) {
    say("device auto picks ", gpus == 1 ? "the GPU, which takes " : "the GPUs, which take ",
        counted(gpus, "rank"), " in place of ", hardware.ranks);
    hardware.ranks = gpus;
  }
  if (!hardware.tuning.path.empty())
    if (const Probe tuned = probe_gpu_in_child(hardware.tuning); tuned.gpus == 0)
      fail("cannot use ", hardware.tuning.path, ": ", tuned.text);
  return {hardware,
          hardware.ranks == 1 ? first : concat(hardware.ranks, " ranks, from ", first, " on")};
}

}  // namespace

void TuningFile::load_into(ht_stream* stream) const {
  if (!path.empty()) check(ht_stream_load_tuning(stream, text.data(), text.size()));
}

ht_stream_desc Hardware::stream_desc() const {
  auto desc =
      sized(ht_stream_desc{.device = device, .threads = threads, .isa = isa, .tf32 = tf32 ? 1 : 0});
  if (!is_gpu() && threads == 0)
    desc.threads = std::max(1, settled(desc).threads / ranks_on_this_host());
  return desc;
}

ht_launcher_info read_launcher(int ranks) {
  auto launcher = sized(ht_launcher_info{});
  if (ht_launcher_read(&launcher) != HT_OK) fail(last_reason());
  if (launcher.size > 1 && ranks > 1 && ranks != launcher.size)
    fail("ranks is ", ranks, ", but the launcher has started ", launcher.size,
         "; set ranks to 1 or to that");
  return launcher;
}

HardwareChoice choose_hardware(const std::string& device, int ranks, int threads) {
  const ht_launcher_info launcher = read_launcher(ranks);
  return choose_hardware(device, {.ranks = launcher.size > 1 ? launcher.size : ranks,
                                  .launcher = launcher,
                                  .threads = threads});
}

std::string kind_of_device(const Hardware& hardware) {
  constexpr const char* kIsaNames[] = {"", "portable code", "AVX2", "AVX-512", "AVX-512 with bf16"};
  if (!hardware.is_gpu()) return kIsaNames[settled(hardware.stream_desc()).isa];
  auto info = sized(ht_gpu_info{});
  check(ht_gpu_describe(hardware.device.index, &info));
  return info.name;
}

std::string describe_cpu(const Hardware& hardware) {
  return concat(counted(settled(hardware.stream_desc()).threads, "thread"), " on the CPU (",
                kind_of_device(hardware), ")");
}

std::string describe_gpu(int index) {
  auto info = sized(ht_gpu_info{});
  check(ht_gpu_describe(index, &info));
  return concat("cuda:", index, " (", info.name, ", ", info.memory_bytes >> 20, " MiB, ",
                info.cublaslt_version == 0 ? "without" : "with", " cuBLASLt)");
}

HardwareChoice choose_hardware(const std::string& device, const Hardware& wanted) {
  if (device != "cpu") {
    const auto [gpus, text] = probe_gpu_in_child();
    if (gpus > 0) return on_gpus(wanted, gpus, device == "cuda", text);
    if (device == "cuda") fail("device is cuda, but ", text);
    say("device auto picks the CPU, since ", text);
  }
  if (!wanted.tuning.path.empty())
    say("the CPU takes no tuning, so ", wanted.tuning.path, " is not used");
  if (wanted.tf32) say("the CPU has no tf32, so it computes in fp32");
  return {wanted, concat(counted(wanted.ranks, "rank"), " x ", describe_cpu(wanted))};
}

}  // namespace train

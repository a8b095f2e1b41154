// What a job runs on.
#pragma once

#include <string>

#include "train/device/tensor.hpp"
#include "train/files/file.hpp"

namespace train {

// That the program starts by itself, so that a slip cannot flood the host.
constexpr int kMostOwnRanks = 64;

// Read once, so that all ranks load the same.
struct TuningFile {
  fs::path path;  // empty if there is none
  std::string text;

  void load_into(ht_stream* stream) const;
};

struct Hardware {
  ht_device device = kHost;
  int gpus = 0;  // on this host
  int ranks = 1;
  ht_launcher_info launcher{.size = 1};  // with more than one rank, it has started them all
  int threads = 0;                       // for each rank; 0 shares out the processors
  ht_cpu_isa isa = HT_ISA_BEST;
  bool tf32 = false;
  bool vendor_gemm = true;
  TuningFile tuning;

  bool is_gpu() const { return device.type == HT_DEVICE_CUDA; }
  bool is_launched() const { return launcher.size > 1; }
  int ranks_on_this_host() const { return is_launched() ? launcher.local_size : ranks; }
  ht_stream_desc stream_desc() const;
};

struct HardwareChoice {
  Hardware hardware;
  std::string description;  // such as "2 ranks x 1 thread on the CPU (AVX-512)"
};

// `device` is auto, cpu or cuda. Says where it departs from `wanted`. Leaves no thread and no CUDA
// state behind, so the caller may still fork.
HardwareChoice choose_hardware(const std::string& device, const Hardware& wanted);

// `ranks` is the config's, which must not contradict the launcher.
ht_launcher_info read_launcher(int ranks);

// Both of those, for a command that sets nothing else.
HardwareChoice choose_hardware(const std::string& device, int ranks, int threads);

std::string describe_cpu(const Hardware& hardware);
std::string describe_gpu(int index);
// What decides the last bits: the model of GPU, or the CPU's instruction set.
std::string kind_of_device(const Hardware& hardware);

}  // namespace train

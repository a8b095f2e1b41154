// What the gpusim command was asked for. It reaches the program under test through the environment.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace gpusim {

struct Architecture {
  const char* name;
  const char* card;
  int number;
  int multiprocessors, threads_per_sm, blocks_per_sm;
  int shared_per_block, shared_per_sm, l2_bytes;
  int memory_gib;
};

inline constexpr Architecture kArchitectures[] = {
    {"sm_75", "T4", 75, 40, 1024, 16, 65536, 65536, 4 << 20, 16},  // for testing refusals
    {"sm_80", "A100", 80, 108, 2048, 32, 166912, 167936, 40 << 20, 40},
    {"sm_86", "RTX 3090", 86, 82, 1536, 16, 101376, 102400, 6 << 20, 24},
    {"sm_89", "RTX 4090", 89, 128, 1536, 24, 101376, 102400, 72 << 20, 24},
    {"sm_90a", "H100", 90, 132, 2048, 32, 232448, 233472, 50 << 20, 80},
};

// The same on all of them.
constexpr int kMaxBlockThreads = 1024, kRegistersPerSm = 65536, kMaxClusterBlocks = 8;
constexpr int kSharedWithoutOptIn = 48 << 10, kReservedShared = 1024;
constexpr uint32_t kMaxBlock[] = {1024, 1024, 64}, kMaxGrid[] = {0x7fffffff, 65535, 65535};
constexpr int kMaxGpus = 16;

struct Settings {
  Architecture arch;
  int gpus;
  uint64_t memory_bytes;
  uint64_t seed;
  bool exact, dry;
  // Of a launch with more than `blocks_over` blocks, only these run; -1 is the last.
  std::vector<int64_t> blocks;
  uint64_t blocks_over;
  uint64_t max_polls, max_instructions;  // before a kernel is taken to be stuck
  std::string counters_file, coverage_file, timeline_file;
};

const Settings& settings();

}  // namespace gpusim

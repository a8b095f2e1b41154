#include "runtime/cpu.hpp"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>
#include <tuple>

#include "runtime/error.hpp"

namespace ht {
namespace {

constexpr int kMaxThreads = 1024;
constexpr const char* kIsaNames[] = {nullptr, "portable", "avx2", "avx512"};

ht_cpu_isa best_isa() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return HT_ISA_PORTABLE;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? HT_ISA_AVX512 : HT_ISA_AVX2;
#else
  return HT_ISA_PORTABLE;
#endif
}

ht_cpu_isa default_isa() {
  const char* setting = std::getenv("HALOTILE_CPU_ISA");
  if (setting == nullptr || *setting == '\0') return best_isa();
  for (ht_cpu_isa isa = HT_ISA_PORTABLE; isa <= HT_ISA_AVX512; ++isa)
    if (std::string_view(setting) == kIsaNames[isa]) return isa;
  refuse("HALOTILE_CPU_ISA is '", setting, "', but must be portable, avx2 or avx512, or unset");
}

int available_processors() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : omp_get_num_procs();
}

// One parallel loop. Its atomics repeat the ordering that OpenMP's fork and join already give,
// because ThreadSanitizer cannot see into the OpenMP runtime.
struct Team {
  int64_t tasks;
  const void* body;
  void (*call)(const void*, int64_t, int);
  std::atomic<int64_t> next{0};
  std::atomic<int> finished{0};

  [[gnu::noinline]] void work(int thread) {
    for (int64_t task = next++; task < tasks; task = next++) call(body, task, thread);
    ++finished;
  }
};

[[gnu::no_sanitize("thread"), gnu::noinline]] void fork_and_join(Team* team, int threads) {
#pragma omp parallel num_threads(threads)
  team->work(omp_get_thread_num());
}

}  // namespace

Cpu Cpu::resolve(ht_cpu_isa isa, int threads) {
  require_range("isa", isa, HT_ISA_BEST, HT_ISA_AVX512);
  require_range("threads", threads, 0, kMaxThreads);
  if (isa == HT_ISA_BEST) isa = default_isa();
  if (isa > best_isa())
    fail(HT_UNSUPPORTED, "this processor lacks ", kIsaNames[isa], "; the best that it has is ",
         kIsaNames[best_isa()]);
  return {static_cast<Isa>(isa), threads > 0 ? threads : available_processors()};
}

void Cpu::run_tasks(int64_t tasks, const void* body, Trampoline call) const {
  if (threads == 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  Team team{tasks, body, call};
  team.next = 0;
  // Always the whole team: libgomp ends and restarts threads when a team's size changes.
  fork_and_join(&team, threads);
  std::ignore = team.finished.load();
}

}  // namespace ht

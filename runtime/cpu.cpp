#include "runtime/cpu.hpp"

#include <sched.h>

#include <cstdlib>
#include <string_view>

#include "runtime/error.hpp"
#include "runtime/team.hpp"

namespace ht {
namespace {

constexpr int kMaxThreads = 1024;
constexpr const char* kIsaNames[] = {nullptr, "portable", "avx2", "avx512", "avx512bf16"};

ht_cpu_isa best_isa() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return HT_ISA_PORTABLE;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return HT_ISA_AVX2;
  return __builtin_cpu_supports("avx512bf16") ? HT_ISA_AVX512_BF16 : HT_ISA_AVX512;
#else
  return HT_ISA_PORTABLE;
#endif
}

ht_cpu_isa default_isa() {
  const char* setting = std::getenv("HALOTILE_CPU_ISA");
  if (setting == nullptr || *setting == '\0') return best_isa();
  for (ht_cpu_isa isa = HT_ISA_PORTABLE; isa <= HT_ISA_AVX512_BF16; ++isa)
    if (std::string_view(setting) == kIsaNames[isa]) return isa;
  refuse("HALOTILE_CPU_ISA is '", setting,
         "', but must be portable, avx2, avx512 or avx512bf16, or unset");
}

}  // namespace

const char* name_of(Isa isa) { return kIsaNames[static_cast<int>(isa)]; }

Isa resolve_isa(ht_cpu_isa isa) {
  require_range("isa", isa, HT_ISA_BEST, HT_ISA_AVX512_BF16);
  if (isa == HT_ISA_BEST) isa = default_isa();
  if (isa > best_isa())
    fail(HT_UNSUPPORTED, "this processor lacks ", kIsaNames[isa], "; the best that it has is ",
         kIsaNames[best_isa()]);
  return static_cast<Isa>(isa);
}

int resolve_threads(int threads) {
  require_range("threads", threads, 0, kMaxThreads);
  if (threads > 0) return threads;
  cpu_set_t allowed;
  // This fails only where there are more processors than the set can hold.
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : kMaxThreads;
}

void Cpu::run_tasks(int64_t tasks, const void* body, Trampoline call) const {
  if (threads > 1 && tasks > 1) return team->run({tasks, body, call});
  for (int64_t task = 0; task < tasks; ++task) call(body, task, 0);
}

}  // namespace ht

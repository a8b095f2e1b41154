// Prints the most multiply-adds and copied bytes a second that all this machine's cores reach, as
// JSON.
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

namespace {

constexpr int kChains = 12;  // hide the latency of two units, and fit AVX2's registers
constexpr int64_t kTurns = 20'000'000;
constexpr size_t kCopyBytes = size_t{256} << 20;  // far beyond any cache
constexpr size_t kLineBytes = 64;

// Returns how many it did.
template <class Vector>
[[gnu::always_inline]] inline double multiply_add() {
  const volatile float unknown = 0.5F;
  const Vector factor = Vector{} + unknown;
  Vector sums[kChains];
  for (Vector& sum : sums) sum = Vector{} + unknown;
  for (int64_t turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  double lanes = 0;
  for (const Vector& sum : sums) lanes += sum[0] * static_cast<double>(sizeof sum) / sizeof(float);
  return lanes * kTurns;  // each sum has come to 1
}

#if defined(__x86_64__)
[[gnu::target("avx512f")]] double with_avx512() {
  return multiply_add<float __attribute__((vector_size(64)))>();
}
[[gnu::target("avx2,fma")]] double with_avx2() {
  return multiply_add<float __attribute__((vector_size(32)))>();
}
#endif

double with_widest_vectors(int /*thread*/) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return with_avx512();
  if (__builtin_cpu_supports("avx2")) return with_avx2();
#endif
  return multiply_add<float __attribute__((vector_size(16)))>();
}

double best_rate(int threads, const std::function<double(int)>& work) {
  using Clock = std::chrono::steady_clock;
  double best = 0;
  for (int run = 0; run < 9; ++run) {
    std::vector<double> amounts(threads);
    const auto start = Clock::now();
    {
      std::vector<std::jthread> team;
      team.reserve(threads);
      for (int thread = 0; thread < threads; ++thread)
        team.emplace_back([&, thread] { amounts[thread] = work(thread); });
    }
    best = std::max(
        best, amounts[0] * threads / std::chrono::duration<double>(Clock::now() - start).count());
  }
  return best;
}

}  // namespace

int main() {
  cpu_set_t allowed;
  const int threads = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  const size_t share = 2 * kCopyBytes / threads;
  std::vector<char> from(share * threads, 1), to(from.size());
  const auto copy = [&](int thread) {
    std::memcpy(&to[thread * share], &from[thread * share], share);
    return 2 * static_cast<double>(share);  // read and written
  };
  // On some processors, this is far faster than the C library's way with large blocks.
  const auto copy_by_lines = [&](int thread) {
    const char* source = &from[thread * share];
    char* target = &to[thread * share];
    for (size_t at = 0; at + kLineBytes <= share; at += kLineBytes) {
      std::memcpy(target + at, source + at, kLineBytes);
      asm volatile("" ::: "memory");  // or the compiler makes it one call
    }
    return 2 * static_cast<double>(share);
  };
  std::printf("{\"multiply_adds\": %g, \"bytes\": %g}\n", best_rate(threads, with_widest_vectors),
              std::max(best_rate(threads, copy), best_rate(threads, copy_by_lines)));
}

// What a CPU kernel runs on: an instruction set and some threads.
#pragma once

#include <cstdint>

#include "halotile/stream.h"

namespace ht {

enum class Isa : int32_t {
  portable = HT_ISA_PORTABLE,
  avx2 = HT_ISA_AVX2,
  avx512 = HT_ISA_AVX512,
  avx512_bf16 = HT_ISA_AVX512_BF16
};

// Each applies the default of ht_stream_desc, and refuses what the machine cannot do.
Isa resolve_isa(ht_cpu_isa isa);
int resolve_threads(int threads);
const char* name_of(Isa isa);

class Team;

// A stream's, for use only by the work on that stream.
struct Cpu {
  Isa isa;
  int threads;
  Team* team;

  // Just the calling thread, for so few multiply-adds that waking the others would take longer.
  Cpu for_work(double multiply_adds) const {
    return {isa, multiply_adds < 1 << 16 ? 1 : threads, team};
  }

  // Calls body(task, thread) for each task below `tasks`, in any order, with thread < threads.
  // The body must not throw.
  template <class Body>
  void parallel_for(int64_t tasks, const Body& body) const {
    run_tasks(tasks, &body, [](const void* erased, int64_t task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Trampoline = void (*)(const void* body, int64_t task, int thread);
  void run_tasks(int64_t tasks, const void* body, Trampoline call) const;
};

}  // namespace ht

// How CPU kernels reach their vector code.
//
// An op's *_cpu.cpp cuts the work into tasks and is compiled once. Its *_simd.cpp holds only the
// inner loops, written once over `Vec` and compiled for each instruction set; each build fills in
// one table of function pointers, which `simd_table` picks at run time.
#pragma once

#include "runtime/cpu.hpp"

namespace ht {

template <class Table, Isa kIsa>
const Table& simd_table_for();

#define HT_DECLARE_SIMD_TABLE(Table)                   \
  template <>                                          \
  const Table& simd_table_for<Table, Isa::portable>(); \
  template <>                                          \
  const Table& simd_table_for<Table, Isa::avx2>();     \
  template <>                                          \
  const Table& simd_table_for<Table, Isa::avx512>()

template <class Table>
const Table& simd_table([[maybe_unused]] const Cpu& cpu) {
#if defined(__x86_64__)
  if (cpu.isa >= Isa::avx512) return simd_table_for<Table, Isa::avx512>();
  if (cpu.isa == Isa::avx2) return simd_table_for<Table, Isa::avx2>();
#endif
  return simd_table_for<Table, Isa::portable>();
}

// Scratch rows are padded to this many floats, which is whole vectors on every instruction set.
constexpr int64_t kMaxLanes = 16;

}  // namespace ht

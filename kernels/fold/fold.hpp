// The arithmetic of a reduction: flat arrays combined element by element, from first to last.
#pragma once

#include <cstddef>
#include <type_traits>

#include "halotile/collectives.h"
#include "runtime/cpu.hpp"
#include "runtime/dtype.hpp"

namespace ht {

struct Fold {
  ht_reduction reduction;
  DType dtype;
  int64_t elements;
  std::byte* output;  // may be a term
  bool accumulates;   // whether it holds an earlier result, which then comes first
  int terms;
  // The terms are evenly spaced, but for the rank's own, which never travelled.
  const std::byte* arrivals;
  int64_t spacing;
  int own_index;
  const std::byte* own;

  constexpr const std::byte* term(int index) const {
    return index == own_index ? own : arrivals + index * spacing;
  }
};

// Runs at once, on the calling thread's team.
void run_on_cpu(const Fold& op, Cpu cpu);

// A mean is a sum that the caller divides.
template <class Number>
constexpr Number combine(ht_reduction reduction, Number a, Number b) {
  const bool is_nan = a != a;  // NOLINT(misc-redundant-expression): this takes integers too
  if (reduction == HT_REDUCE_MAX) return a > b || is_nan ? a : b;
  if (reduction == HT_REDUCE_MIN) return a < b || is_nan ? a : b;
  // Unsigned arithmetic wraps.
  using Wide = std::conditional_t<std::is_integral_v<Number>, uint64_t, Number>;
  // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8 is a number here, and keeps its sign
  const auto left = static_cast<Wide>(a), right = static_cast<Wide>(b);
  return static_cast<Number>(reduction == HT_REDUCE_PRODUCT ? left * right : left + right);
}

// For the dtypes that have a type in C++ and no vector code.
template <class Number>
constexpr void fold_element(const Fold& op, int64_t index) {
  const auto at = [&](const std::byte* array) {
    const Number value = reinterpret_cast<const Number*>(array)[index];
    return op.dtype == DType::boolean ? static_cast<Number>(value != 0) : value;
  };
  Number result = at(op.accumulates ? op.output : op.term(0));
  for (int term = op.accumulates ? 0 : 1; term < op.terms; ++term) {
    result = combine(op.reduction, result, at(op.term(term)));
    if (op.dtype == DType::boolean) result = static_cast<Number>(result != 0);
  }
  if constexpr (std::is_floating_point_v<Number>)
    if (op.reduction == HT_REDUCE_MEAN) result /= op.terms;
  reinterpret_cast<Number*>(op.output)[index] = result;
}

// Calls body(Number{}) with the type of such a dtype.
template <class Body>
constexpr void with_plain_number(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::f64: return body(double{});
    case DType::i64: return body(int64_t{});
    case DType::i32: return body(int32_t{});
    case DType::i16: return body(int16_t{});
    case DType::i8: return body(int8_t{});
    default: return body(uint8_t{});
  }
}

}  // namespace ht

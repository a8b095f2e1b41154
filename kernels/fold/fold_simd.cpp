#include "kernels/fold/fold_simd.hpp"

#include <cstring>

#include "kernels/simd/access.hpp"

namespace ht {
namespace {

// Whole vectors of one dtype. Half precision is worth more here than AnyAccess's call.
template <DType kDType>
struct Whole {
  static Vec get(const std::byte* from) {
    if constexpr (kDType == DType::f32) return load(reinterpret_cast<const float*>(from));
    HalfBits bits;
    std::memcpy(&bits, from, sizeof bits);
    return kDType == DType::bf16 ? from_bf16(bits) : from_f16(bits);
  }
  static void put(std::byte* to, Vec value) {
    if constexpr (kDType == DType::f32) return store(reinterpret_cast<float*>(to), value);
    const HalfBits bits = kDType == DType::bf16 ? to_bf16(value) : to_f16(value);
    std::memcpy(to, &bits, sizeof bits);
  }
};

struct Tail {
  DType dtype;
  int count;
  Vec get(const std::byte* from) const { return load_any(from, dtype, 1, count); }
  void put(std::byte* to, Vec value) const { store_any(to, dtype, 1, count, value); }
};

template <class Access>
[[gnu::always_inline]] inline void fold_vector(const Fold& op, int64_t byte, Access access) {
  Vec result = access.get((op.accumulates ? op.output : op.term(0)) + byte);
  for (int term = op.accumulates ? 0 : 1; term < op.terms; ++term) {
    const Vec next = access.get(op.term(term) + byte);
    if (op.reduction == HT_REDUCE_SUM || op.reduction == HT_REDUCE_MEAN)
      result += next;
    else if (op.reduction == HT_REDUCE_PRODUCT)
      result *= next;
    else  // only NaN fails the comparison with infinity, and max and min pass on one in `next`
      result = result <= kInfinity
                   ? op.reduction == HT_REDUCE_MAX ? max(result, next) : min(result, next)
                   : result;
  }
  if (op.reduction == HT_REDUCE_MEAN) result /= static_cast<float>(op.terms);
  access.put(op.output + byte, result);
}

// By value, so that the compiler knows that no store changes it.
template <DType kDType>
void fold_as(const Fold op, Range elements) {
  int64_t at = elements.first;
  for (; at + kLanes <= elements.end(); at += kLanes)
    fold_vector(op, at * size_of(kDType), Whole<kDType>{});
  if (at < elements.end())
    fold_vector(op, at * size_of(kDType), Tail{kDType, lanes_left(at, elements.end())});
}

void fold_floats(const Fold& op, Range elements) {
  if (op.dtype == DType::f32) return fold_as<DType::f32>(op, elements);
  op.dtype == DType::bf16 ? fold_as<DType::bf16>(op, elements) : fold_as<DType::f16>(op, elements);
}

}  // namespace

template <>
const FoldKernels& simd_table_for<FoldKernels, kIsa>() {
  static constexpr FoldKernels kTable{fold_floats};
  return kTable;
}

}  // namespace ht

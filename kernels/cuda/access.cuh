// How kernels see tensors: by element, or by vectors of up to 16 bytes.
#pragma once

#include "kernels/cuda/launcher.hpp"
#include "kernels/cuda/numbers.cuh"

namespace ht::cuda {

HT_DEVICE float load_float(const std::byte* from, DType dtype) {
  if (dtype == DType::f32) return *reinterpret_cast<const float*>(from);
  const uint32_t bits = *reinterpret_cast<const uint16_t*>(from);
  return dtype == DType::bf16 ? widen<Bf16>(bits, 0) : widen<Fp16>(bits, 0);
}

HT_DEVICE void store_float(std::byte* to, DType dtype, float value) {
  if (dtype == DType::f32)
    *reinterpret_cast<float*>(to) = value;
  else
    *reinterpret_cast<uint16_t*>(to) =
        dtype == DType::bf16 ? round_pair<Bf16>(value, 0) : round_pair<Fp16>(value, 0);
}

// A view of any strides and dtype. Absent if it has no data.
template <int kRank>
struct Strided {
  std::byte* data = nullptr;
  int64_t steps[kRank] = {};  // in bytes
  DType dtype = DType::f32;

  Strided() = default;
  Strided(const View& view) : data(view.data), dtype(view.dtype) {
    for (int dim = 0; dim < std::min(kRank, view.rank); ++dim)
      steps[dim] = view.strides[dim] * size_of(dtype);
  }

  HT_BOTH explicit operator bool() const { return data != nullptr; }
  // Trailing indices default to 0.
  template <class... Index>
  HT_BOTH std::byte* at(Index... index) const {
    std::byte* address = data;
    [[maybe_unused]] int dim = 0;
    ((address += index * steps[dim++]), ...);
    return address;
  }
  template <class Element, class... Index>
  HT_DEVICE Element& element(Index... index) const {
    return *reinterpret_cast<Element*>(at(index...));
  }
  template <class... Index>
  HT_DEVICE float get(Index... index) const {
    return load_float(at(index...), dtype);
  }
  template <class... Index>
  HT_DEVICE void set(float value, Index... index) const {
    store_float(at(index...), dtype, value);
  }
};

// 16 bytes of consecutive elements, kept packed until they are used.
template <class T>
struct alignas(kVectorBytes) Pack {
  static constexpr int kSize = kVectorBytes / sizeof(T);
  uint32_t words[4];

  HT_DEVICE static Pack load(const std::byte* from) { return *reinterpret_cast<const Pack*>(from); }
  HT_DEVICE void store(std::byte* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  // The first `count` elements, `step` bytes apart. The rest load as zero.
  HT_DEVICE static Pack gather(const std::byte* from, int64_t step, int count) {
    using Bits = std::conditional_t<kIsHalf<T>, uint16_t, uint32_t>;
    Pack pack{};
#pragma unroll
    for (int i = 0; i < kSize; ++i, from += step)
      if (i < count)
        pack.words[i * 4 / kSize] |= uint32_t{*reinterpret_cast<const Bits*>(from)}
                                     << (kIsHalf<T> ? i % 2 * 16 : 0);
    return pack;
  }
  HT_DEVICE void scatter(std::byte* to, int64_t step, int count) const {
    using Bits = std::conditional_t<kIsHalf<T>, uint16_t, uint32_t>;
#pragma unroll
    for (int i = 0; i < kSize; ++i, to += step)
      if (i < count)
        *reinterpret_cast<Bits*>(to) = words[i * 4 / kSize] >> (kIsHalf<T> ? i % 2 * 16 : 0);
  }

  // `i` must be known at compile time.
  HT_DEVICE float operator[](int i) const {
    if constexpr (kIsHalf<T>) return widen<T>(words[i / 2], i % 2);
    return __uint_as_float(words[i % 4]);
  }

  HT_DEVICE static Pack round(const float* values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kIsHalf<T>)
        pack.words[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
      else
        pack.words[i] = __float_as_uint(values[i]);
    }
    return pack;
  }
};

// sum plus the dot product of two packs.
template <class T>
HT_DEVICE float add_dot(float sum, const std::byte* left, const std::byte* right) {
  const auto a = Pack<T>::load(left), b = Pack<T>::load(right);
#pragma unroll
  for (int i = 0; i < a.kSize; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// Moves kWidth consecutive elements of a tensor whose dtype and stride are known only at run time.
// That costs branches which the whole grid takes alike, and which a kernel bound by memory hides.
// kWidth is 4, or 8 if the dtype is half.
template <int kWidth>
struct RunAccess {
  using Bits = Pack<float>;
  int64_t step = 0;  // in bytes
  DType dtype = DType::f32;
  bool aligned = false;

  RunAccess() = default;
  RunAccess(const View& view)
      : step(view ? view.strides[view.rank - 1] * size_of(view.dtype) : 0),
        dtype(view.dtype),
        aligned(view && has_aligned_rows(view, kWidth * size_of(dtype))) {}

  // Apart from `widen`, so that several loads can be in flight.
  HT_DEVICE Bits fetch(const std::byte* from, int count) const {
    const bool whole = aligned && count >= kWidth;
    count = min(count, kWidth);
    if (kWidth == 4 && dtype == DType::f32)
      return whole ? Bits::load(from) : Bits::gather(from, step, count);
    if (!whole) return std::bit_cast<Bits>(Pack<Bf16>::gather(from, step, count));
    if (kWidth == 8) return Bits::load(from);
    const uint2 pairs = *reinterpret_cast<const uint2*>(from);
    return {pairs.x, pairs.y};
  }

  HT_DEVICE void widen(const Bits& bits, float (&values)[kWidth]) const {
    const auto from = [&](const auto& pack) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = pack[i];
    };
    if (kWidth == 4 && dtype == DType::f32) return from(bits);
    dtype == DType::bf16 ? from(std::bit_cast<Pack<Bf16>>(bits))
                         : from(std::bit_cast<Pack<Fp16>>(bits));
  }

  HT_DEVICE void put(std::byte* to, int count, const float (&values)[kWidth]) const {
    const bool whole = aligned && count >= kWidth;
    count = min(count, kWidth);
    if (kWidth == 4 && dtype == DType::f32)
      return whole ? Bits::round(values).store(to) : Bits::round(values).scatter(to, step, count);
    Pack<Bf16> halves{};
#pragma unroll
    for (int i = 0; i < kWidth; i += 2)
      halves.words[i / 2] = dtype == DType::bf16 ? round_pair<Bf16>(values[i], values[i + 1])
                                                 : round_pair<Fp16>(values[i], values[i + 1]);
    if (!whole) return halves.scatter(to, step, count);
    if (kWidth == 8) return halves.store(to);
    *reinterpret_cast<uint2*>(to) = {halves.words[0], halves.words[1]};
  }
};

}  // namespace ht::cuda

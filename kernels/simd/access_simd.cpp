#include "kernels/simd/access.hpp"

namespace ht {
inline namespace HT_SIMD_NAME {
namespace {

template <class Vector, class Element>
Vector gather(const Element* from, int64_t stride, int count) {
  Vector lanes{};
  if (stride == 1 && count == kLanes)
    std::memcpy(&lanes, from, sizeof lanes);
  else
    for (int i = 0; i < count; ++i) lanes[i] = from[i * stride];
  return lanes;
}

template <class Vector, class Element>
void scatter(Element* to, int64_t stride, int count, Vector lanes) {
  if (stride == 1 && count == kLanes)
    std::memcpy(to, &lanes, sizeof lanes);
  else
    for (int i = 0; i < count; ++i) to[i * stride] = lanes[i];
}

}  // namespace

Vec load_any(const std::byte* from, DType dtype, int64_t stride, int count) {
  if (dtype == DType::f32) {
    const auto* floats = reinterpret_cast<const float*>(from);
    if (stride == 1) return load_first(floats, count);
    if (stride == 0 && count == kLanes) return splat(*floats);
    return gather<Vec>(floats, stride, count);
  }
  if (dtype == DType::boolean) {
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    const auto* flags = reinterpret_cast<const uint8_t*>(from);
    if (stride == 0 && count == kLanes) return splat(*flags != 0 ? 1 : 0);
    return __builtin_convertvector(gather<Bytes>(flags, stride, count), Bits) != 0 ? splat(1)
                                                                                   : Vec{};
  }
  const auto halves = gather<HalfBits>(reinterpret_cast<const uint16_t*>(from), stride, count);
  return dtype == DType::bf16 ? from_bf16(halves) : from_f16(halves);
}

void store_any(std::byte* to, DType dtype, int64_t stride, int count, Vec value) {
  if (dtype != DType::f32)
    scatter(reinterpret_cast<uint16_t*>(to), stride, count,
            dtype == DType::bf16 ? to_bf16(value) : to_f16(value));
  else if (stride == 1 && count < kLanes)
    store_first(reinterpret_cast<float*>(to), value, count);
  else
    scatter(reinterpret_cast<float*>(to), stride, count, value);
}

}  // namespace HT_SIMD_NAME
}  // namespace ht

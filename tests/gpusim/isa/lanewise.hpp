// Instructions that are one function of their operands, lane by lane.
#pragma once

#include <cmath>
#include <type_traits>
#include <utility>

#include "tests/gpusim/isa/decoder.hpp"

namespace gpusim {

// Registers narrower than 32 bits leave the rest of their word undefined.
template <class T>
T from_lane(const uint32_t* words, int lane) {
  if constexpr (sizeof(T) == 8)
    return std::bit_cast<T>(words[lane] | uint64_t{words[kLanes + lane]} << 32);
  else if constexpr (sizeof(T) == 4)
    return std::bit_cast<T>(words[lane]);
  else
    return static_cast<T>(std::is_same_v<T, bool> ? words[lane] & 1 : words[lane]);
}

template <class T>
void to_lane(uint32_t* words, int lane, T value) {
  if constexpr (sizeof(T) == 8) {
    words[lane] = std::bit_cast<uint64_t>(value);
    words[kLanes + lane] = std::bit_cast<uint64_t>(value) >> 32;
  } else if constexpr (std::is_same_v<T, float>) {
    words[lane] = std::isnan(value) ? kF32.nan() : std::bit_cast<uint32_t>(value);
  } else {
    words[lane] = static_cast<uint32_t>(value);
  }
}

inline void copy_lanes(uint32_t* __restrict to, const uint32_t* __restrict from, Mask lanes) {
  if (lanes == kAllLanes) return static_cast<void>(std::memcpy(to, from, 4 * kLanes));
#pragma GCC unroll 1
  for (uint32_t lane = 0; lane < kLanes; ++lane)
    to[lane] ^= (to[lane] ^ from[lane]) & -(lanes >> lane & 1);
}

namespace detail {

template <bool kCheap, class Function, class Result, class... Sources, size_t... kIndex>
void emit_lanewise(Decoder& d, Function function, Result (Function::*)(Sources...) const,
                   std::index_sequence<kIndex...>) {
  const Value to = d.value(0);
  const std::array<Value, sizeof...(Sources)> from{d.value(kIndex + 1)...};
  if (d.count() != from.size() + 1 || (sizeof(Result) == 8 && !to.wide) ||
      (from[kIndex].negated || ...))
    throw Unsupported{};
  d.emit([=](Warp& warp, Mask lanes) {
    const uint32_t* words[] = {warp.read(from[kIndex])...};
    const auto result = [&](int lane) {
      return function(from_lane<Sources>(words[kIndex], lane)...);
    };
    if constexpr (kCheap) {
      alignas(32) uint32_t results[sizeof(Result) == 8 ? 2 * kLanes : kLanes];
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; ++lane) to_lane(results, lane, result(lane));
      for (size_t at = 0; at < std::size(results); at += kLanes)
        copy_lanes(warp.write(to) + at, results + at, lanes);
    } else {
      for (const int lane : Lanes{lanes}) to_lane(warp.write(to), lane, result(lane));
    }
  });
}

template <bool kCheap, class Function, class Result, class... Sources>
void emit_lanewise(Decoder& d, Function function, Result (Function::*call)(Sources...) const) {
  emit_lanewise<kCheap>(d, function, call, std::index_sequence_for<Sources...>{});
}

}  // namespace detail

// The function's parameter and result types say how to read and write the operands. It is
// vectorised over all lanes, active or not.
template <class Function>
void vectorise(Decoder& d, Function function) {
  detail::emit_lanewise<true>(d, function, &Function::operator());
}

// The same for a costly function, which is called for the active lanes alone.
template <class Function>
void for_each_lane(Decoder& d, Function function) {
  detail::emit_lanewise<false>(d, function, &Function::operator());
}

// Calls decode(T{}) with the C++ type of an integer type's registers.
template <class Decode>
void with_unsigned(Type type, const Decode& decode) {
  if (type.is_float()) throw Unsupported{};
  type.bits == 64 ? decode(uint64_t{}) : decode(uint32_t{});
}

template <class Decode>
void with_integer(Type type, const Decode& decode) {
  if (type.is_float() || type.bits < 16) throw Unsupported{};
  if (type.bits == 16) return type.kind == 's' ? decode(int16_t{}) : decode(uint16_t{});
  if (type.kind != 's') return with_unsigned(type, decode);
  type.bits == 64 ? decode(int64_t{}) : decode(int32_t{});
}

}  // namespace gpusim

// Integer arithmetic and bit manipulation.
#include <algorithm>
#include <climits>

#include "tests/gpusim/isa/lanewise.hpp"

namespace gpusim {
namespace {

using u32 = uint32_t;
using u64 = uint64_t;

template <class T>
constexpr u32 kBits = 8 * sizeof(T);
template <class T>
using Doubled = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 8, __int128_t,
                       std::conditional_t<sizeof(T) == 4, int64_t, int>>,
    std::conditional_t<sizeof(T) == 8, __uint128_t, std::conditional_t<sizeof(T) == 4, u64, u32>>>;

// An instruction that is one expression in a and b, of the type T.
#define BINARY(with_types, expression)                                                       \
  [](Decoder& d) {                                                                           \
    with_types(d.take_type(),                                                                \
               [&]<class T>(T) { vectorise(d, [](T a, T b) -> T { return expression; }); }); \
  }

void add_with_carry(Decoder& d, Type type, bool subtracts, bool reads, bool writes) {
  const Value to = d.value(0), a = d.value(1), b = d.value(2), carry{.slot = ptx::kCarrySlot};
  type.kind = 'u';
  d.emit([=](Warp& warp, Mask lanes) {
    for (const int lane : Lanes{lanes}) {
      const __uint128_t x = type.extend(warp.get(a, lane));
      const __uint128_t y =
          __uint128_t{type.extend(warp.get(b, lane))} + (reads ? warp.get(carry, lane) : 0);
      const __uint128_t result = subtracts ? x - y : x + y;
      warp.set(to, lane, static_cast<u64>(result));
      if (writes) warp.set(carry, lane, static_cast<u64>(result >> type.bits & 1));
    }
  });
}

void add(Decoder& d) {
  const Type type = d.take_type();
  const bool subtracts = d.opcode.starts_with("sub");
  const bool reads = d.opcode.ends_with('c'), writes = d.take("cc");
  if (reads || writes) return add_with_carry(d, type, subtracts, reads, writes);
  if (!type.is_float() && !subtracts && d.take("sat"))
    return vectorise(d, [](int32_t a, int32_t b) {
      return static_cast<int32_t>(std::clamp<int64_t>(int64_t{a} + b, INT_MIN, INT_MAX));
    });
  with_unsigned(type, [&]<class T>(T) {
    if (subtracts) return vectorise(d, [](T a, T b) -> T { return a - b; });
    vectorise(d, [](T a, T b) -> T { return a + b; });
  });
}

void multiply(Decoder& d) {
  const int part = d.require_any({"lo", "hi", "wide"});
  const Type type = d.take_type();
  const bool adds = d.opcode == "mad";
  if (part == 0)
    return with_unsigned(type, [&]<class T>(T) {
      if (adds) return vectorise(d, [](T a, T b, T c) -> T { return a * b + c; });
      vectorise(d, [](T a, T b) -> T { return a * b; });
    });
  with_integer(type, [&]<class T>(T) {
    using Wide = Doubled<T>;
    if (part == 1 && adds)
      return vectorise(d, [](T a, T b, T c) -> T { return (Wide{a} * b >> kBits<T>)+c; });
    if (part == 1) return vectorise(d, [](T a, T b) -> T { return Wide{a} * b >> kBits<T>; });
    if constexpr (sizeof(T) == 8)
      throw Unsupported{};
    else if (adds)
      vectorise(d, [](T a, T b, Wide c) -> Wide { return Wide{a} * b + c; });
    else
      vectorise(d, [](T a, T b) -> Wide { return Wide{a} * b; });
  });
}

// Division by zero gives all ones on the H100.
void divide(Decoder& d) {
  with_integer(d.take_type(), [&]<class T>(T) {
    for_each_lane(d, [remainder = d.opcode == "rem"](T a, T b) -> T {
      if (b == 0) return static_cast<T>(-1);
      if (std::is_signed_v<T> && b == static_cast<T>(-1)) return remainder ? 0 : -a;
      return remainder ? a % b : a / b;
    });
  });
}

void shift_left(Decoder& d) {
  with_unsigned(d.take_type(), [&]<class T>(T) {
    vectorise(d, [](T a, u32 by) -> T { return a << by % kBits<T> & -T{by < kBits<T>}; });
  });
}

void shift_right(Decoder& d) {
  with_integer(d.take_type(), [&]<class T>(T) {
    vectorise(d, [](T a, u32 by) -> T {
      return a >> std::min(by, kBits<T> - 1) & -T{std::is_signed_v<T> || by < kBits<T>};
    });
  });
}

void funnel_shift(Decoder& d) {
  const bool left = d.require_any({"l", "r"}) == 0, wraps = d.require_any({"wrap", "clamp"}) == 0;
  d.require({"b32"});
  vectorise(d, [=](u32 low, u32 high, u32 by) -> u32 {
    by = wraps ? by % 32 : std::min(by, 32U);
    return (u64{high} << 32 | low) >> (left ? 32 - by : by);
  });
}

template <class T>
T low_bits(u32 count) {
  return count >= kBits<T> ? ~T{0} : (T{1} << count) - 1;
}

void extract_bits(Decoder& d) {
  const Type type = d.take_type();
  with_unsigned(type, [&]<class T>(T) {
    for_each_lane(d, [extends = type.kind == 's'](T a, uint8_t start, uint8_t length) -> T {
      if (length == 0) return 0;
      const T inside = start < kBits<T> ? low_bits<T>(std::min<u32>(length, kBits<T> - start)) : 0;
      const bool sign = extends && (a >> std::min<u32>(start + length - 1, kBits<T> - 1) & 1) != 0;
      return (a >> start % kBits<T> & inside) | (sign ? ~inside : 0);
    });
  });
}

void insert_bits(Decoder& d) {
  with_unsigned(d.take_type(), [&]<class T>(T) {
    for_each_lane(d, [](T field, T into, uint8_t start, uint8_t length) -> T {
      if (start >= kBits<T>) return into;
      return into ^ ((into ^ field << start) & low_bits<T>(length) << start);
    });
  });
}

void count_bits(Decoder& d) {
  const bool shift = d.take("shiftamt");
  const Type type = d.take_type();
  if (type.kind == 's') throw Unsupported{};
  with_unsigned(type, [&]<class T>(T) {
    if (d.opcode == "popc") return for_each_lane(d, [](T a) { return std::popcount(a); });
    if (d.opcode == "clz") return for_each_lane(d, [](T a) { return std::countl_zero(a); });
    for_each_lane(d, [=](T a) -> int {
      return shift && a != 0 ? std::countl_zero(a) : static_cast<int>(std::bit_width(a)) - 1;
    });
  });
}

void reverse_bits(Decoder& d) {
  with_unsigned(d.take_type(), [&]<class T>(T) {
    for_each_lane(d, [](T a) {
      T reversed = 0;
      for (u32 bit = 0; bit < kBits<T>; ++bit, a >>= 1) reversed = reversed << 1 | (a & 1);
      return reversed;
    });
  });
}

void permute_bytes(Decoder& d) {
  d.require({"b32"});
  vectorise(d, [](u32 low, u32 high, u32 choices) {
    u32 result = 0;
    for (u32 i = 0; i < 4; ++i) {
      const u32 choice = choices >> 4 * i;
      const u32 byte = ((choice & 4) != 0 ? high : low) >> 8 * (choice & 3) & 0xff;
      result |= ((choice & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return result;
  });
}

void look_up_bits(Decoder& d) {
  d.require({"b32"});
  vectorise(d, [](u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (u32 row = 0; row < 8; ++row)
      result |= -(table >> row & 1) & ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) &
                ((row & 1) != 0 ? c : ~c);
    return result;
  });
}

void unary(Decoder& d) {
  with_integer(d.take_type(), [&]<class T>(T) {
    if (d.opcode == "not") return vectorise(d, [](T a) -> T { return ~a; });
    vectorise(d, [always = d.opcode == "neg"](T a) -> T { return always || a <= 0 ? -a : a; });
  });
}

}  // namespace

Opcodes integer_opcodes() {
  return {{"add", add},
          {"addc", add},
          {"sub", add},
          {"subc", add},
          {"mul", multiply},
          {"mad", multiply},
          {"div", divide},
          {"rem", divide},
          {"min", BINARY(with_integer, std::min(a, b))},
          {"max", BINARY(with_integer, std::max(a, b))},
          {"and", BINARY(with_unsigned, a & b)},
          {"or", BINARY(with_unsigned, a | b)},
          {"xor", BINARY(with_unsigned, a ^ b)},
          {"not", unary},
          {"neg", unary},
          {"abs", unary},
          {"shl", shift_left},
          {"shr", shift_right},
          {"shf", funnel_shift},
          {"bfe", extract_bits},
          {"bfi", insert_bits},
          {"popc", count_bits},
          {"clz", count_bits},
          {"bfind", count_bits},
          {"brev", reverse_bits},
          {"prmt", permute_bytes},
          {"lop3", look_up_bits}};
}

}  // namespace gpusim

// The operations that atom, red, redux and bulk reductions share.
#pragma once

#include "tests/gpusim/isa/decoder.hpp"

namespace gpusim {

struct Reduction {
  enum Operation { kAdd, kMin, kMax, kAnd, kOr, kXor, kExchange, kIncrement, kCompareAndSwap };

  static Operation take_operation(Decoder& d) {
    return static_cast<Operation>(
        d.require_any({"add", "min", "max", "and", "or", "xor", "exch", "inc", "cas"}));
  }
  static Reduction take(Decoder& d) {
    d.take("noftz");
    const Reduction reduction{take_operation(d), d.take_type()};
    if (reduction.type.is_float() && reduction.operation != kAdd) throw Unsupported{};
    return reduction;
  }

  uint64_t add_floats(uint64_t a, uint64_t b, bool flushes) const {
    if (type.bits == 64)
      return std::bit_cast<uint64_t>(std::bit_cast<double>(a) + std::bit_cast<double>(b));
    const auto tidy = [&](uint32_t bits) { return flushes ? flush(type.format, bits) : bits; };
    const auto sum = [&](uint32_t x, uint32_t y) {
      const Format f = type.format;
      return tidy(encode(f, fused(decode(f, tidy(x)), 1, decode(f, tidy(y)))));
    };
    return type.pair ? sum(a >> 16, b >> 16) << 16 | sum(a & 0xffff, b & 0xffff) : sum(a, b);
  }

  uint64_t operator()(uint64_t old, uint64_t b, uint64_t c = 0, bool flushes = false) const {
    old = type.extend(old), b = type.extend(b);
    const bool is_less =
        type.kind == 's' ? static_cast<int64_t>(b) < static_cast<int64_t>(old) : b < old;
    switch (operation) {
      case kAdd: return type.is_float() ? add_floats(old, b, flushes) : old + b;
      case kMin: return is_less ? b : old;
      case kMax: return is_less ? old : b;
      case kAnd: return old & b;
      case kOr: return old | b;
      case kXor: return old ^ b;
      case kExchange: return b;
      case kIncrement: return old >= b ? 0 : old + 1;
      case kCompareAndSwap: return old == b ? c : old;
    }
    return old;
  }

  Operation operation;
  Type type;
};

inline uint64_t load_element(const std::byte* from, uint32_t bytes) {
  if (bytes == 4) return load<uint32_t>(from);
  if (bytes == 8) return load<uint64_t>(from);
  return bytes == 2 ? load<uint16_t>(from) : load<uint8_t>(from);
}

inline void store_element(std::byte* to, uint32_t bytes, uint64_t bits) {
  if (bytes == 4) return store<uint32_t>(to, bits);
  if (bytes == 8) return store<uint64_t>(to, bits);
  bytes == 2 ? store<uint16_t>(to, bits) : store<uint8_t>(to, bits);
}

}  // namespace gpusim

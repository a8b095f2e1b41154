// cvt, comparisons and selection.
#include "tests/gpusim/isa/float_mode.hpp"
#include "tests/gpusim/isa/lanewise.hpp"

namespace gpusim {
namespace {

// Holds every value of every type.
using Exact = long double;

uint32_t nearest_bf16(uint32_t bits) {
  const bool is_nan = (bits & ~kF32.sign()) > kF32.infinity();
  return is_nan ? kBf16.nan() : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Keeps a sticky bit of what double cannot hold, so that encoding rounds only once.
double narrow(Exact value) {
  const auto high = static_cast<double>(value);
  return std::isfinite(high) && high != value ? fused(high, 1, static_cast<double>(value - high))
                                              : high;
}

uint64_t clamp_to(Type type, Exact value) {
  const int magnitude_bits = type.bits - (type.kind == 's' ? 1 : 0);
  if (std::isnan(value)) return type.bits == 64 ? 1ULL << 63 : 0;
  const Exact limit = std::ldexp(Exact{1}, magnitude_bits);
  value = std::clamp(value, type.kind == 's' ? -limit : 0, limit - 1);
  return value < 0 ? static_cast<int64_t>(value) : static_cast<uint64_t>(value);
}

void convert_exactly(Decoder& d, Type to, Type from, FloatMode mode, int to_integer) {
  const Value result = d.value(0), first = d.value(1), last = d.value(d.count() - 1);
  const auto convert = [=](uint64_t raw) -> uint64_t {
    raw = from.extend(raw);
    if (to.format == kTf32 && mode.rounding == Rounding::nearest_away &&
        std::isnan(decode(kF32, raw)))
      return raw & ~0x1fffU;
    Exact value = from.kind == 's' ? Exact(static_cast<int64_t>(raw)) : Exact(raw);
    if (from.is_float()) {
      const double x = from.bits == 64 ? std::bit_cast<double>(raw) : mode.read(from.format, raw);
      const double rounded[] = {x, std::nearbyint(x), std::trunc(x), std::floor(x), std::ceil(x)};
      value = rounded[to_integer + 1];
    }
    if (!to.is_float()) return clamp_to(to, value);
    if (to.bits == 64) return std::bit_cast<uint64_t>(static_cast<double>(value));
    return mode.finish(to.format, narrow(value)) >> to.format.unused_bits << to.format.unused_bits;
  };
  d.emit([=](Warp& warp, Mask lanes) {
    for (const int lane : Lanes{lanes}) {
      const uint64_t high = to.pair ? convert(warp.get(first, lane)) << 16 : 0;
      warp.set(result, lane, high | convert(warp.get(last, lane)));
    }
  });
}

void convert_integer(Decoder& d, Type to, Type from) {
  // Both extensions, as one: keep the narrower type's bits, and copy its sign or not.
  const Type kept = to.bits <= from.bits ? to : from;
  const uint64_t mask = ~0ULL >> (64 - kept.bits), sign = kept.kind == 's' ? mask / 2 + 1 : 0;
  if (!d.value(0).wide)
    return vectorise(d, [=](uint32_t a) -> uint32_t { return ((a & mask) ^ sign) - sign; });
  if (kept.bits == 64) return vectorise(d, [](uint64_t a) { return a; });
  vectorise(d, [=](uint32_t a) -> uint64_t { return ((a & mask) ^ sign) - sign; });
}

void convert(Decoder& d) {
  const int to_integer = d.take_any({"rni", "rzi", "rmi", "rpi"});
  const FloatMode mode(d);
  const Type to = d.take_type(), from = d.take_type();
  if (mode.is_plain() && to_integer < 0) {
    if (!to.is_float() && !from.is_float()) return convert_integer(d, to, from);
    const auto is = [](Type type, int bits, Format format = kF32) {
      return type.is_float() && type.bits == bits && type.format == format;
    };
    if (is(to, 32) && is(from, 16, kBf16)) return vectorise(d, [](uint32_t a) { return a << 16; });
    if (is(to, 16, kBf16) && is(from, 32))
      return vectorise(d, [](uint32_t a) { return nearest_bf16(a); });
    if (is(to, 32, kBf16) && is(from, 32))
      return vectorise(
          d, [](uint32_t a, uint32_t b) { return nearest_bf16(a) << 16 | nearest_bf16(b); });
    if (is(to, 32) && is(from, 16, kF16))
      return for_each_lane(d, [](uint16_t a) { return decode(kF16, a); });
    if (is(to, 64) && is(from, 32)) return vectorise(d, [](float a) -> double { return a; });
    if (is(to, 32) && is(from, 64))
      return vectorise(d, [](double a) { return static_cast<float>(a); });
    if (is(to, 32) && !from.is_float() && from.bits >= 16)
      return with_integer(
          from, [&]<class T>(T) { vectorise(d, [](T a) { return static_cast<float>(a); }); });
  }
  if (to.bits == 64 && to.is_float() && mode.rounding != Rounding::nearest_even)
    throw Unsupported{};
  convert_exactly(d, to, from, mode, to_integer);
}

// Which outcomes make a comparison true.
struct Relation {
  bool less, equal, greater, unordered;

  template <class T>
  bool holds(T a, T b) const {
    return ((a < b) & less) | ((a == b) & equal) | ((a > b) & greater) |
           ((std::isnan(a) | std::isnan(b)) & unordered);
  }
};

Relation take_relation(Decoder& d) {
  // Bit 0 of the position is "less", bit 1 "equal", bit 2 "greater" and bit 3 "unordered".
  const int alias = d.take_any({"lo", "ls", "hi", "hs"});
  const int bits = alias >= 0 ? std::array{1, 3, 4, 6}[alias]
                              : d.require_any({"", "lt", "eq", "le", "gt", "ne", "ge", "num", "nan",
                                               "ltu", "equ", "leu", "gtu", "neu", "geu"});
  return {(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0, (bits & 8) != 0};
}

void compare(Decoder& d) {
  const Relation relation = take_relation(d);
  const FloatMode mode(d);
  const Type type = d.take_type();
  const auto natively = [&]<class T>(T) {
    vectorise(d, [=](T a, T b) -> uint32_t { return relation.holds(a, b); });
  };
  if (!type.is_float()) return with_integer(type, natively);
  if (type.bits == 64) return natively(0.0);
  if (type.format == kF32 && !mode.flushes) return natively(0.0F);
  if (type.pair) throw Unsupported{};
  for_each_lane(d, [=](uint32_t a, uint32_t b) {
    return relation.holds(mode.read(type.format, type.extend(a)),
                          mode.read(type.format, type.extend(b)));
  });
}

void select(Decoder& d) {
  with_unsigned({'b', d.take_type().bits}, [&]<class T>(T) {
    vectorise(d, [](T a, T b, uint32_t first) -> T { return b ^ ((a ^ b) & -T{first & 1}); });
  });
}

}  // namespace

Opcodes convert_opcodes() { return {{"cvt", convert}, {"setp", compare}, {"selp", select}}; }

}  // namespace gpusim

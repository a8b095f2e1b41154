// Floating-point arithmetic. The usual forms run on the host's own; any other is computed in double
// and rounded once. Approximate instructions are correctly rounded, which is within their bounds.
#include "tests/gpusim/isa/float_mode.hpp"
#include "tests/gpusim/isa/lanewise.hpp"

namespace gpusim {
namespace {

// A NaN loses to a number, and +0 is greater than -0.
template <class T>
T greater(T a, T b) {
  if (a == b) return a + b == 0 ? a + b : a;
  return a > b || std::isnan(b) ? a : b;
}

using Formula = double (*)(double x, double y, double z, Rounding rounding);

void emit_formula(Decoder& d, Type type, FloatMode mode, Formula formula) {
  if (type.bits == 64 && mode.rounding != Rounding::nearest_even) throw Unsupported{};
  const bool keeps_nan = d.take("NaN");
  const Value to = d.value(0);
  std::array<Value, 3> from{d.value(1), d.value(1), d.value(1)};
  for (size_t i = 2; i < d.count(); ++i) from.at(i - 1) = d.value(i);
  const auto apply = [=](double x, double y, double z) {
    return keeps_nan && std::isunordered(x, y) ? NAN : formula(x, y, z, mode.rounding);
  };
  d.emit([=](Warp& warp, Mask lanes) {
    for (const int lane : Lanes{lanes}) {
      const auto wide = [&](int i) { return std::bit_cast<double>(warp.get(from[i], lane)); };
      const auto narrow = [&](int shift) {
        const auto part = [&](int i) {
          const uint32_t word = warp.read(from[i])[lane];
          return mode.read(type.format, type.format.bits() == 16 ? word >> shift & 0xffff : word);
        };
        return mode.finish(type.format, apply(part(0), part(1), part(2))) << shift;
      };
      warp.set(to, lane,
               type.bits == 64 ? std::bit_cast<uint64_t>(apply(wide(0), wide(1), wide(2)))
                               : narrow(0) | (type.pair ? narrow(16) : 0));
    }
  });
}

// `native` makes the host's form for float or double.
template <class Native>
void arithmetic(Decoder& d, Formula formula, Native native) {
  const Type type = d.take_type();
  if (!type.is_float()) throw Unsupported{};
  const FloatMode mode(d);
  if (!mode.is_plain() || type.format != kF32 || d.has_leftovers()) {
    emit_formula(d, type, mode, formula);
  } else if (type.bits == 64) {
    vectorise(d, native(0.0));
  } else {
    vectorise(d, native(0.0F));
  }
}

// Both formulas are in x, y and z; the first rounds by `mode`.
#define FORMULA(expression)                                          \
  [](double x, [[maybe_unused]] double y, [[maybe_unused]] double z, \
     [[maybe_unused]] Rounding mode) -> double { return expression; }
// NOLINTBEGIN(bugprone-macro-parentheses): `parameters` is a list that has its own
#define ARITHMETIC(exact, parameters, native)                                     \
  [](Decoder& d) {                                                                \
    arithmetic(d, FORMULA(exact),                                                 \
               []<class T>(T) { return [] parameters -> T { return native; }; }); \
  }
// NOLINTEND(bugprone-macro-parentheses)
#define APPROXIMATE(exact)                               \
  [](Decoder& d) {                                       \
    d.require({"approx"});                               \
    const Type type = d.take_type();                     \
    emit_formula(d, type, FloatMode(d), FORMULA(exact)); \
  }

void divide(Decoder& d) {
  if (d.take("approx")) {
    const Type type = d.take_type();
    // It multiplies by a reciprocal that is flushed to zero.
    return emit_formula(d, type, FloatMode(d),
                        FORMULA(std::fabs(y) > 0x1p126 ? x * std::copysign(0, y) : x / y));
  }
  d.take("full");
  ARITHMETIC(x / y, (T x, T y), x / y)(d);
}

void reciprocal(Decoder& d) {
  d.take("approx");
  ARITHMETIC(1 / x, (T x), 1 / x)(d);
}

void square_root(Decoder& d) {
  d.take("approx");
  ARITHMETIC(std::sqrt(x), (T x), std::sqrt(x))(d);
}

void copy_sign(Decoder& d) {
  with_unsigned({'b', d.take_type().bits}, [&]<class T>(T) {
    vectorise(d, [](T sign, T value) -> T { return value ^ ((value ^ sign) & ~(~T{0} >> 1)); });
  });
}

// Hardware reduces the angle in fixed point, so a tiny one becomes zero.
double sine(double x) { return std::fabs(x) < 0x1p-26 ? std::copysign(0, x) : std::sin(x); }

}  // namespace

Opcodes float_opcodes() {
  return {{"add", ARITHMETIC(fused(x, 1, y, mode), (T x, T y), x + y)},
          {"sub", ARITHMETIC(fused(x, 1, -y, mode), (T x, T y), x - y)},
          {"mul", ARITHMETIC(x * y, (T x, T y), x * y)},
          {"fma", ARITHMETIC(fused(x, y, z, mode), (T x, T y, T z), std::fma(x, y, z))},
          {"neg", ARITHMETIC(-x, (T x), -x)},
          {"abs", ARITHMETIC(std::fabs(x), (T x), std::fabs(x))},
          {"max", ARITHMETIC(greater(x, y), (T x, T y), greater(x, y))},
          {"min", ARITHMETIC(-greater(-x, -y), (T x, T y), -greater(-x, -y))},
          {"div", divide},
          {"rcp", reciprocal},
          {"sqrt", square_root},
          {"copysign", copy_sign},
          {"rsqrt", APPROXIMATE(1 / std::sqrt(x))},
          {"ex2", APPROXIMATE(std::exp2(x))},
          {"lg2", APPROXIMATE(std::log2(x))},
          {"sin", APPROXIMATE(sine(x))},
          {"cos", APPROXIMATE(std::cos(x))},
          {"tanh", APPROXIMATE(std::tanh(x))}};
}

}  // namespace gpusim

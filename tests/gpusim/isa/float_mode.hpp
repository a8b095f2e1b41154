// The modifiers that say how a floating-point result is finished.
#pragma once

#include <algorithm>
#include <cmath>

#include "tests/gpusim/isa/decoder.hpp"

namespace gpusim {

struct FloatMode {
  explicit FloatMode(Decoder& d)
      : rounding(static_cast<Rounding>(std::max(d.take_any({"rn", "rna", "rz", "rm", "rp"}), 0))),
        flushes(d.take("ftz")),
        saturates(d.take("sat")),
        stays_finite(d.take("satfinite")),
        rectifies(d.take("relu")) {}

  bool is_plain() const {
    return rounding == Rounding::nearest_even && !flushes && !saturates && !stays_finite &&
           !rectifies;
  }

  double read(Format format, uint32_t bits) const {
    return decode(format, flushes ? flush(format, bits) : bits);
  }

  uint32_t finish(Format format, double value) const {
    if (saturates) value = value > 0 ? std::min(value, 1.0) : 0;
    if (rectifies && value <= 0) value = 0;
    uint32_t bits = encode(format, value, rounding);
    if (stays_finite && (bits & ~format.sign()) == format.infinity())
      bits -= 1U << format.unused_bits;
    if (!flushes) return bits;
    // Whether a result is tiny is judged after rounding it with all of its bits.
    const uint32_t doubled = encode(format, 2 * value, rounding) & format.infinity();
    return doubled >> (format.fraction_bits + format.unused_bits) < 2 ? bits & format.sign() : bits;
  }

  Rounding rounding;
  bool flushes, saturates, stays_finite, rectifies;
};

}  // namespace gpusim
